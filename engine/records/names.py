"""Looks up the parameters and tracks that records refer to by number."""

from .base import Record
from .loop import ParamInfo, Params, Track

# A sweep can define without end; the oldest definitions are forgotten first.
MAX_PARAMS = 50_000
MAX_TRACKS = 5_000


class Names:
    """The definitions of one rank."""

    def __init__(self) -> None:
        self.params: dict[int, ParamInfo] = {}
        self.tracks: dict[int, Track] = {}
        self._models_by_name: dict[str, set[str]] = {}

    def observe(self, record: Record) -> None:
        if isinstance(record, Params):
            for info in record.params:
                self._forget(info.id)
                self.params[info.id] = info
                self._models_by_name.setdefault(info.name, set()).add(info.model)
            while len(self.params) > MAX_PARAMS:
                self._forget(next(iter(self.params)))
        elif isinstance(record, Track):
            self.tracks[record.track] = record
            if len(self.tracks) > MAX_TRACKS:
                del self.tracks[next(iter(self.tracks))]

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
