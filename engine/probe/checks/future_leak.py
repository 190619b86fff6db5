"""PLACEHOLDER"""

from ..training.check import Check


class FutureLeakCheck(Check):
    name = "future leak"
