"""PLACEHOLDER"""

from ..training.check import Check


class NoTrainingCheck(Check):
    name = "no training"
