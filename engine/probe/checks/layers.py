"""PLACEHOLDER"""

from ..training.check import Check


class LayersCheck(Check):
    name = "layers"
