"""PLACEHOLDER"""

from ..training.check import Check


class ScheduleCheck(Check):
    name = "schedule"
