"""PLACEHOLDER"""

from ..compat.patches import Patches
from ..training.calls import Calls
from ..training.state import LoopState


def install(patches: Patches, state: LoopState, calls: Calls) -> None: ...
