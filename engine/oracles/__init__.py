"""Published update rules, in float64. To add one, write a file and list it here."""

from . import adam, adaptive, schedule_free, sgd, signs
from .base import Oracle

ORACLES: tuple[Oracle, ...] = (
    *sgd.ORACLES,
    *adam.ORACLES,
    *adaptive.ORACLES,
    *signs.ORACLES,
    *schedule_free.ORACLES,
)
