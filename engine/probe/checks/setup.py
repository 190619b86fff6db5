"""PLACEHOLDER"""

from ..training.check import Check


class SetupCheck(Check):
    name = "setup"
