"""The checks that run in the script's process, in the order in which they see each event."""

from .checks import Check
from .gradcheck.flag import GradcheckFlag
from .origin.check import NonFiniteCheck
from .origin.sites import Sites
from .saved import SavedTensorCheck
from .twins.pairing import Pairing
from .updates.check import UpdateCheck
from .updates.masters import MasterCheck

CHECKS: tuple[type[Check], ...] = (
    Sites,
    NonFiniteCheck,
    SavedTensorCheck,
    GradcheckFlag,
    UpdateCheck,
    MasterCheck,
    Pairing,
)
