"""Looks up the parameters and tracks that records refer to by number."""

from collections import Counter, OrderedDict

from .base import Record
from .loop import Backward, ParamInfo, Params, Step, Track

# A sweep can define without end; the oldest definitions are forgotten first.
MAX_PARAMS = 50_000
MAX_TRACKS = 5_000
# Beyond this many tracks, one that has been idle for as many steps belongs to a finished model.
IDLE_TRACKS = IDLE_STEPS = 1_000


class Names:
    """The definitions of one rank."""

    def __init__(self) -> None:
        self.params: dict[int, ParamInfo] = {}
        self.tracks: dict[int, Track] = {}
        self._models_by_name: dict[str, set[str]] = {}
        self._used_at: OrderedDict[int, int] = OrderedDict()  # a step by track, the stalest first
        self._holders: Counter[int] = Counter()  # how many tracks hold each parameter
        self._reached: list[int] = []  # by the latest backward
        self._step = 0

    def observe(self, record: Record) -> None:
        if isinstance(record, Params):
            for info in record.params:
                self._forget(info.id)
                self.params[info.id] = info
                self._models_by_name.setdefault(info.name, set()).add(info.model)
            while len(self.params) > MAX_PARAMS:
                self._forget(next(iter(self.params)))
        elif isinstance(record, Track):
            self._define(record)
        elif isinstance(record, Backward):
            self._step, self._reached = record.step, record.params or self._reached
        elif isinstance(record, Step) and record.track in self._used_at:
            self._step = self._used_at[record.track] = record.step
            self._used_at.move_to_end(record.track)

    def _define(self, track: Track) -> None:
        self._holders.update(_params_of(track))
        if old := self.tracks.get(track.track):
            self._release(old)
        self.tracks[track.track] = track
        self._used_at.setdefault(track.track, self._step)
        while len(self.tracks) > IDLE_TRACKS:
            stalest, used_at = next(iter(self._used_at.items()))
            is_idle = self._step - used_at > IDLE_STEPS
            if not is_idle and len(self.tracks) <= MAX_TRACKS:
                break
            del self._used_at[stalest]
            unheld = self._release(self.tracks.pop(stalest))
            for param in unheld.difference(self._reached) if is_idle else ():
                self._forget(param)

    def _release(self, track: Track) -> set[int]:
        """Returns those of its parameters that no other track holds."""
        self._holders.subtract(params := _params_of(track))
        unheld = {param for param in params if not self._holders[param]}
        for param in unheld:
            del self._holders[param]
        return unheld

    def _forget(self, param: int) -> None:
        if old := self.params.pop(param, None):
            models = self._models_by_name.get(old.name, set())
            models.discard(old.model)
            if not models:
                self._models_by_name.pop(old.name, None)

    def param(self, param: int) -> str:
        """Its name, led by its model's where two models use that name."""
        info = self.params.get(param)
        if info is None:
            return f"parameter {param}"
        shared = len(self._models_by_name.get(info.name, ())) > 1
        return f"{info.model}.{info.name}" if shared and info.model else info.name

    def params_of(self, track: int) -> frozenset[int]:
        groups = self.tracks[track].groups if track in self.tracks else ()
        return frozenset(param for group in groups for param in group.params)

    def track(self, track: int) -> str:
        known = self.tracks.get(track)
        return known.name if known else f"track {track}"

    def optimizer(self, track: int) -> str:
        known = self.tracks.get(track)
        return known.optimizer if known else "the optimizer"


def _params_of(track: Track) -> set[int]:
    return {param for group in track.groups for param in group.params}
