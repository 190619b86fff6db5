"""Sees learning-rate schedulers being built.

Their `step` is left alone. Any subclass may override it, and how far one has got can be read from
the scheduler itself.
"""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau, SequentialLR

from ..compat.patches import Observer, Patches
from ..script.frames import user_place
from ..training.calls import Calls
from ..training.events import SchedulerBuilt


def install(patches: Patches, calls: Calls) -> None:
    def built(args: list[Any], _: Any) -> None:
        calls.loop_call(SchedulerBuilt(args[0], user_place()))

    # The last two never call the first's constructor. A `ChainedScheduler` is seen by its parts.
    for kind in (LRScheduler, SequentialLR, ReduceLROnPlateau):
        patches.observe(kind, "__init__", Observer(lambda args, _: args[:1], built))
