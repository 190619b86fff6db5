from .base import Rule


class FutureLeak(Rule):
    name = "future-leak"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
