from .base import Rule


class BadLoad(Rule):
    name = "bad-load"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
