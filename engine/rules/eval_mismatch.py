from .base import Rule


class EvalMismatch(Rule):
    name = "eval-mismatch"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
