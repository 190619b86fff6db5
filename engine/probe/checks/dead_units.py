"""PLACEHOLDER"""

from ..training.check import Check


class DeadUnitsCheck(Check):
    name = "dead units"
