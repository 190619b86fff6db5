"""PLACEHOLDER"""

from ..training.check import Check


class SpikesCheck(Check):
    name = "spikes"
