"""Rules judge records and never import torch. To add one, write a file and list it here."""

from .base import Rule
from .eval_mode import WrongMode
from .graph_leak import GraphLeak
from .lost_gradient import LostGradient
from .no_gradient import NoGradient
from .non_finite import NonFiniteRule
from .not_optimized import NotOptimized
from .rank_divergence import RankDivergence
from .scaled_clip import ScaledClipping
from .stale_gradient import StaleGradient
from .twin_mismatch import TwinMismatch
from .update_lost import UpdateLost
from .update_mismatch import UpdateMismatch
from .wrong_backward import WrongBackward
from .zero_lr import ZeroLr

RULES: tuple[type[Rule], ...] = (
    NonFiniteRule,
    WrongBackward,
    UpdateMismatch,
    TwinMismatch,
    UpdateLost,
    StaleGradient,
    LostGradient,
    NotOptimized,
    NoGradient,
    ZeroLr,
    ScaledClipping,
    WrongMode,
    GraphLeak,
    RankDivergence,
)
