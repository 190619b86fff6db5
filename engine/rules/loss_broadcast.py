from .base import Rule


class LossBroadcast(Rule):
    name = "loss-broadcast"
    summary = "PLACEHOLDER"
    reads = ()
    explanation = "PLACEHOLDER"
