"""The checks that run in the script's process, in the order in which they see each event."""

from .checks import Check
from .cruise import CruiseControl
from .gradcheck.flag import GradcheckFlag
from .heap import SpareBlocks
from .loop.clipping import Clipping
from .loop.device_memory import AcceleratorMemory
from .loop.discards import Discards
from .loop.eval_mode import EvalMode
from .loop.idle import IdleParameters
from .loop.leaks import GraphLeaks
from .loop.replicas import UndeclaredReplicas
from .loop.reuse import GradientReuse
from .loop.schedule_free import ScheduleFreeMode
from .loop.unoptimized import ManualUpdates
from .old_saved import HookSpans
from .origin.check import NonFiniteCheck
from .origin.sites import Sites
from .redirect import DeviceRedirect
from .saved import SavedTensorCheck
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
