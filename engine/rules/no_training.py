from .base import Rule


class NoTraining(Rule):
    name = "no-training"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
