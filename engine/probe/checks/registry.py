"""The checks that run in the script's process, in the order in which they see each event."""

from ..compat.old_saved import HookSpans
from ..cruise import CruiseControl
from ..graph.sites import Sites
from ..heap import SpareBlocks
from ..startup.redirect import DeviceRedirect
from ..training.check import Check
from ..training.manual_updates import ManualUpdates
from .device_memory import AcceleratorMemory
from .eval_mode import EvalMode
from .gradcheck.flag import GradcheckFlag
from .graph_leak import GraphLeaks
from .lost_gradient import Discards
from .no_gradient import IdleParameters
from .non_finite.check import NonFiniteCheck
from .replicas import UndeclaredReplicas
from .saved_tensors import SavedTensorCheck
from .scaled_clip import Clipping
from .schedule_free import ScheduleFreeMode
from .stale_gradient import GradientReuse
from .twins.pairing import Pairing
from .updates.check import UpdateCheck
from .updates.masters import MasterCheck

CHECKS: tuple[type[Check], ...] = (
    DeviceRedirect,
    SpareBlocks,
    HookSpans,
    Sites,
    NonFiniteCheck,
    SavedTensorCheck,
    GradcheckFlag,
    UpdateCheck,
    MasterCheck,
    Pairing,
    GradientReuse,
    Discards,
    ManualUpdates,
    IdleParameters,
    Clipping,
    EvalMode,
    ScheduleFreeMode,
    GraphLeaks,
    UndeclaredReplicas,
    AcceleratorMemory,
    CruiseControl,
)
