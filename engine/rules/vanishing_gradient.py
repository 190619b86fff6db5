from .base import Rule


class VanishingGradient(Rule):
    name = "vanishing-gradient"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
