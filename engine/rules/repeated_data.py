from .base import Rule


class RepeatedData(Rule):
    name = "repeated-data"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
