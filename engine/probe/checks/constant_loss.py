"""PLACEHOLDER"""

from ..training.check import Check


class ConstantLossCheck(Check):
    name = "constant loss"
