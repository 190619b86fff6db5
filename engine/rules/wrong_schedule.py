from .base import Rule


class WrongSchedule(Rule):
    name = "wrong-schedule"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
