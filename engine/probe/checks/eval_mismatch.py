"""PLACEHOLDER"""

from ..training.check import Check


class EvalMismatchCheck(Check):
    name = "eval mismatch"
