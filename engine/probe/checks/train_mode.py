"""PLACEHOLDER"""

from ..training.check import Check


class TrainModeCheck(Check):
    name = "train mode"
