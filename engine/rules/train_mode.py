from .base import Rule


class TrainMode(Rule):
    name = "train-mode"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
