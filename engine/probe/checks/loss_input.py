"""PLACEHOLDER"""

from ..training.check import Check


class LossInputCheck(Check):
    name = "loss input"
