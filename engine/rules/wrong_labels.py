from .base import Rule


class WrongLabels(Rule):
    name = "wrong-labels"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
