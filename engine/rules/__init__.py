"""Rules judge records and never import torch. To add one, write a file and list it here."""

from .base import Rule
from .non_finite import NonFiniteRule
from .twin_mismatch import TwinMismatch
from .update_lost import UpdateLost
from .update_mismatch import UpdateMismatch
from .wrong_backward import WrongBackward

RULES: tuple[type[Rule], ...] = (
    NonFiniteRule,
    WrongBackward,
    UpdateMismatch,
    TwinMismatch,
    UpdateLost,
)
