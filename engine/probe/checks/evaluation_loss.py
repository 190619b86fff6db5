"""PLACEHOLDER"""

from ..training.check import Check


class EvaluationLossCheck(Check):
    name = "evaluation loss"
