"""PLACEHOLDER"""

from ..training.check import Check


class UnevenAccumulationCheck(Check):
    name = "uneven accumulation"
