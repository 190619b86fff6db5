"""Rules judge records and never import torch. To add one, write a file and list it here."""

from .bad_load import BadLoad
from .base import Rule
from .dead_units import DeadUnits
from .eval_mismatch import EvalMismatch
from .eval_mode import WrongMode
from .future_leak import FutureLeak
from .graph_leak import GraphLeak
from .ineffective_clip import IneffectiveClip
from .loss_broadcast import LossBroadcast
from .loss_divergence import LossDivergence
from .lost_gradient import LostGradient
from .memory_growth import MemoryGrowth
from .no_gradient import NoGradient
from .no_training import NoTraining
from .non_finite import NonFiniteRule
from .not_learning import NotLearning
from .not_optimized import NotOptimized
from .rank_divergence import RankDivergence
from .repeated_data import RepeatedData
from .scaled_clip import ScaledClipping
from .stale_gradient import StaleGradient
from .train_mode import TrainMode
from .twin_mismatch import TwinMismatch
from .uneven_accumulation import UnevenAccumulation
from .update_lost import UpdateLost
from .update_mismatch import UpdateMismatch
from .vanishing_gradient import VanishingGradient
from .wrong_backward import WrongBackward
from .wrong_labels import WrongLabels
from .wrong_loss_input import WrongLossInput
from .wrong_schedule import WrongSchedule
from .zero_lr import ZeroLr

# Under each symptom that it may explain, as `tui rules` and the manual list them.
BY_SYMPTOM: dict[str, tuple[type[Rule], ...]] = {
    "My loss is NaN, or blows up": (NonFiniteRule, LossDivergence, IneffectiveClip),
    "My own op or optimizer gives other numbers": (WrongBackward, UpdateMismatch, TwinMismatch),
    "My loss does not fall": (
        UpdateLost,
        StaleGradient,
        LostGradient,
        NotOptimized,
        NoGradient,
        ZeroLr,
        ScaledClipping,
        WrongLossInput,
        LossBroadcast,
        WrongLabels,
        DeadUnits,
        VanishingGradient,
        NotLearning,
        NoTraining,
    ),
    "It learns, but worse than it should": (
        WrongMode,
        WrongSchedule,
        UnevenAccumulation,
        RepeatedData,
        RankDivergence,
    ),
    "Validation or generation is far worse": (FutureLeak, WrongLabels, TrainMode, EvalMismatch),
    "It got worse after a load or a resume": (BadLoad, WrongSchedule),
    "Memory runs out": (GraphLeak, MemoryGrowth),
}
# A record goes to the rules in this order, so a cause must come before what it explains.
RULES = tuple(dict.fromkeys(rule for rules in BY_SYMPTOM.values() for rule in rules))
