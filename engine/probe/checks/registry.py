"""The checks that run in the script's process. Their order makes no difference."""

from ..training.check import Check
from .device_memory import DeviceMemoryCheck
from .eval_mode import EvalModeCheck
from .gradcheck.flag import GradcheckFlag
from .graph_leak import GraphLeakCheck
from .lost_gradient.check import LostGradientCheck
from .no_gradient import NoGradientCheck
from .non_finite.check import NonFiniteCheck
from .replicas import ReplicaCheck
from .saved_tensors import SavedTensorCheck
from .scaled_clip import ScaledClipCheck
from .schedule_free import ScheduleFreeCheck
from .stale_gradient import StaleGradientCheck
from .twins.automatic import AutomaticTwins
from .updates.check import UpdateCheck
from .updates.masters import MasterWeightCheck

CHECKS: tuple[type[Check], ...] = (
    NonFiniteCheck,
    SavedTensorCheck,
    GradcheckFlag,
    UpdateCheck,
    MasterWeightCheck,
    AutomaticTwins,
    StaleGradientCheck,
    LostGradientCheck,
    NoGradientCheck,
    ScaledClipCheck,
    EvalModeCheck,
    ScheduleFreeCheck,
    GraphLeakCheck,
    ReplicaCheck,
    DeviceMemoryCheck,
)
