from .base import Rule


class MemoryGrowth(Rule):
    name = "memory-growth"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
