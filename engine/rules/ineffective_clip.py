from .base import Rule


class IneffectiveClip(Rule):
    name = "ineffective-clip"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
