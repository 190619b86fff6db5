"""The checks that run in the script's process. Their order makes no difference."""

from ..training.check import Check
from .bad_load.first_loss import FirstLossCheck
from .bad_load.fresh_optimizer import FreshOptimizerCheck
from .bad_load.keys import SkippedKeysCheck
from .constant_loss import ConstantLossCheck
from .device_memory import DeviceMemoryCheck
from .eval_mismatch import EvalMismatchCheck
from .eval_mode import EvalModeCheck
from .evaluation_loss import EvaluationLossCheck
from .future_leak import FutureLeakCheck
from .gradcheck.flag import GradcheckFlag
from .graph_leak import GraphLeakCheck
from .host_memory import HostMemoryCheck
from .ineffective_clip import IneffectiveClipCheck
from .labels import LabelsCheck
from .layers import LayersCheck
from .loss_broadcast import LossBroadcastCheck
from .loss_input import LossInputCheck
from .lost_gradient.check import LostGradientCheck
from .no_gradient import NoGradientCheck
from .no_training import NoTrainingCheck
from .non_finite.check import NonFiniteCheck
from .repeated_data import RepeatedDataCheck
from .replicas import ReplicaCheck
from .saved_tensors import SavedTensorCheck
from .scaled_clip import ScaledClipCheck
from .schedule import ScheduleCheck
from .schedule_free import ScheduleFreeCheck
from .setup import SetupCheck
from .spikes import SpikesCheck
from .stale_gradient import StaleGradientCheck
from .train_mode import TrainModeCheck
from .twins.automatic import AutomaticTwins
from .uneven_accumulation import UnevenAccumulationCheck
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
    SetupCheck,
    LayersCheck,
    SpikesCheck,
    EvaluationLossCheck,
    LossInputCheck,
    LossBroadcastCheck,
    LabelsCheck,
    FutureLeakCheck,
    UnevenAccumulationCheck,
    SkippedKeysCheck,
    FreshOptimizerCheck,
    FirstLossCheck,
    IneffectiveClipCheck,
    ScheduleCheck,
    NoTrainingCheck,
    EvalMismatchCheck,
    TrainModeCheck,
    ConstantLossCheck,
    HostMemoryCheck,
    RepeatedDataCheck,
)
