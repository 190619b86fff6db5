"""PLACEHOLDER"""

from ..training.check import Check


class LossBroadcastCheck(Check):
    name = "loss broadcast"
