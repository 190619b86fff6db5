"""Keeps the latest update of each weight, for the inspector to show."""

import weakref

from torch import Tensor

from ...bounded import BoundedDict
from ..compat.compiler import never_compiled
from ..tensors.snapshot import Snapshot
from .parameters import Param, Track

MAX_TRACKS = 8


class LastChanges:
    def __init__(self) -> None:
        # By track id. The weak reference to the optimizer drops the copies when that is deleted.
        self._kept: BoundedDict[int, tuple[list[Param], Snapshot, object]] = BoundedDict(MAX_TRACKS)

    def keep(self, track: Track, params: list[Param], snapshot: Snapshot) -> None:
        if (optimizer := track.optimizer()) is not None:
            watch = weakref.ref(optimizer, never_compiled(lambda _: self.forget(track)))
            self._kept[track.id] = (params, snapshot, watch)

    def forget(self, track: Track) -> None:
        self._kept.pop(track.id, None)

    def of(self, param: Param) -> tuple[Tensor | None, bool]:
        """Its latest update, and whether that is only a sample."""
        for params, snapshot, _ in reversed(list(self._kept.values())):
            if param in params:
                index = params.index(param)
                return snapshot.change(index), index in snapshot.sampled
        return None, False
