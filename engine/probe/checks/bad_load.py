"""PLACEHOLDER"""

from ..training.check import Check


class BadLoadCheck(Check):
    name = "bad load"
