"""PLACEHOLDER"""

from ..training.check import Check


class HostMemoryCheck(Check):
    name = "host memory"
