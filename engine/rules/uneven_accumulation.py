from .base import Rule


class UnevenAccumulation(Rule):
    name = "uneven-accumulation"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
