from .base import Rule


class NotLearning(Rule):
    name = "not-learning"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
