"""PLACEHOLDER"""

from ..training.check import Check


class LabelsCheck(Check):
    name = "labels"
