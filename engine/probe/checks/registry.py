"""The checks that run in the script's process. Their order makes no difference."""

from ..training.check import Check
from .bad_load.first_loss import FirstLossCheck
from .bad_load.fresh_optimizer import FreshOptimizerCheck
from .bad_load.keys import SkippedKeysCheck
from .constant_loss.check import ConstantLossCheck
from .device_memory import DeviceMemoryCheck
from .eval_mode import EvalModeCheck
from .evaluation.check import EvaluationCheck
from .gradcheck.flag import GradcheckFlag
from .graph_leak.check import GraphLeakCheck
from .host_memory.check import HostMemoryCheck
from .ineffective_clip import IneffectiveClipCheck
from .layers.check import LayersCheck
from .losses.accumulation import UnevenAccumulationCheck
from .losses.broadcast import LossBroadcastCheck
from .losses.classes import OneClassCheck
from .losses.inputs import LossInputCheck
from .losses.tokens import TokenLabelsCheck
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
from .setup.check import SetupCheck
from .setup.checksums import ChecksumCheck
from .setup.settings import OptimizerSettingsCheck
from .setup.start import StartCheck
from .spikes.check import SpikesCheck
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
    SetupCheck,
    StartCheck,
    ChecksumCheck,
    OptimizerSettingsCheck,
    LayersCheck,
    SpikesCheck,
    EvaluationCheck,
    LossInputCheck,
    LossBroadcastCheck,
    OneClassCheck,
    TokenLabelsCheck,
    UnevenAccumulationCheck,
    SkippedKeysCheck,
    FreshOptimizerCheck,
    FirstLossCheck,
    IneffectiveClipCheck,
    ScheduleCheck,
    NoTrainingCheck,
    ConstantLossCheck,
    HostMemoryCheck,
    RepeatedDataCheck,
)
