"""PLACEHOLDER"""

from ..training.check import Check


class RepeatedDataCheck(Check):
    name = "repeated data"
