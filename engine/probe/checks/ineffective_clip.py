"""PLACEHOLDER"""

from ..training.check import Check


class IneffectiveClipCheck(Check):
    name = "ineffective clip"
