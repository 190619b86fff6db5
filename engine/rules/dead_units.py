from .base import Rule


class DeadUnits(Rule):
    name = "dead-units"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
