from .base import Rule


class LossDivergence(Rule):
    name = "loss-divergence"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
