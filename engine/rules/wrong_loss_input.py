from .base import Rule


class WrongLossInput(Rule):
    name = "wrong-loss-input"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
