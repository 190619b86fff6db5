"""Gathers a run's records into one `Moment` for each step of each rank."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...bounded import BoundedDict
from ...records.base import Record
from ...records.batches import CHECKSUM_BYTES, CHECKSUM_STEPS, BatchChecksums
from ...records.evaluations import EvaluationPass
from ...records.layers import LayerPrints
from ...records.loop import Backward, Logged, ManualUpdate, Params, SkippedStep, Step, Track
from ...records.names import MAX_TRACKS, Names
from ...records.setup import ModelStart, OptimizerSettings

LATE_STEPS = CHECKSUM_STEPS + 8  # a step's records have all come by then
MAX_RESULTS = 1_024  # evaluations, and logged names, in one step
MAX_STARTS = 64
MAX_NAME_LISTS = 256
CLASS, BY_HAND = "class", "a hand-written update"
LOOSE = -1  # stands for the track of the weights that no optimizer holds


class Columns(NamedTuple):
    """A record, with the names of its parameters as they stood then."""

    record: Backward | Step | ManualUpdate
    names: list[str]


@dataclass(slots=True)
class Update:
    """One track's part of a step. It stands for all the backwards that fed it."""

    kind: str  # the tag of the record that closed it, or that of `Backward` if none has
    name: str | None = None  # the track's
    loss: float | None = None
    first_loss: float | None = None  # of its first backward
    loss_scale: float | None = None
    backward: Columns | None = None  # the last, which leaves the sum of all their gradients
    written: Columns | None = None
    settings: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class Moment:
    rank: int
    step: int
    backwards: int = 0
    updates: dict[int, Update] = field(default_factory=dict)  # by track, in the order of steps
    starts: list[ModelStart] = field(default_factory=list)
    batch: BatchChecksums | None = None  # of this step among others
    layers: LayerPrints | None = None
    evaluations: dict[str, float] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)


class _Rank:
    def __init__(self) -> None:
        self.open: dict[int, Moment] = {}  # by step
        self._names = Names()
        self._name_lists: BoundedDict[tuple[int, ...], list[str]] = BoundedDict(MAX_NAME_LISTS)
        self._settings: BoundedDict[int, dict[str, str]] = BoundedDict(MAX_TRACKS)

    def feed(self, record: Record) -> None:
        if isinstance(record, Backward):
            self._backward(record)
        elif isinstance(record, Step | SkippedStep):
            self._step(record)
        elif isinstance(record, ManualUpdate):
            update = self._at(record).updates.setdefault(LOOSE, _by_hand())
            update.written = self._columns(record)
        elif isinstance(record, Logged):
            if len(logged := self._at(record).logged) < MAX_RESULTS:
                logged.update(record.values)
        elif isinstance(record, EvaluationPass) and record.loss is not None:
            if len(evaluations := self._at(record).evaluations) < MAX_RESULTS:
                evaluations[record.name] = record.loss
        elif isinstance(record, BatchChecksums) and record.tensors:
            for later in range(len(record.tensors[0].sums) // CHECKSUM_BYTES):
                if moment := self.open.get(record.step + later):
                    moment.batch = record
        elif isinstance(record, LayerPrints):
            self._at(record).layers = record
        elif isinstance(record, ModelStart):
            if len(starts := self._at(record).starts) < MAX_STARTS:
                starts.append(record)
        elif isinstance(record, OptimizerSettings):
            read = {setting.name: setting.value for setting in record.settings}
            self._settings[record.track] = {CLASS: self._names.optimizer(record.track), **read}
        elif isinstance(record, Params | Track):
            self._names.observe(record)
            self._name_lists.clear()

    def _at(self, record: Record) -> Moment:
        step: int = record.step  # type: ignore[attr-defined]
        return self.open.get(step) or self.open.setdefault(step, Moment(record.rank, step))

    def _backward(self, record: Backward) -> None:
        moment, columns = self._at(record), self._columns(record)
        moment.backwards += 1
        for track in record.tracks or [LOOSE]:
            if (update := _unskipped(moment, track)) is None:
                update = Update(record.TAG) if record.tracks else _by_hand()
                update.first_loss, moment.updates[track] = record.loss, update
            if update.kind in (record.TAG, ManualUpdate.TAG):  # it has yet to step
                update.backward, update.loss_scale = columns, record.loss_scale
                if record.loss is not None:
                    update.loss = (update.loss or 0.0) + record.loss

    def _step(self, record: Step | SkippedStep) -> None:
        moment, track = self._at(record), record.track
        update = _unskipped(moment, track) or Update(record.TAG)
        moment.updates.pop(track, None)
        moment.updates[track] = update
        update.kind, update.name = record.TAG, self._names.track(track)
        update.settings = self._settings.get(track) or {CLASS: self._names.optimizer(track)}
        if isinstance(record, Step):
            update.loss, update.written = record.loss, self._columns(record)

    def _columns(self, record: Backward | Step | ManualUpdate) -> Columns:
        key = tuple(record.params)
        if (names := self._name_lists.get(key)) is None:
            names = self._name_lists[key] = list(map(self._names.param, key))
        return Columns(record, names)


def _unskipped(moment: Moment, track: int) -> Update | None:
    """A track may try again in the step in which it was skipped. That is another update."""
    update = moment.updates.get(track)
    if update is None or update.kind != SkippedStep.TAG:
        return update
    moment.updates[LOOSE - 1 - track] = moment.updates.pop(track)
    return None


def _by_hand() -> Update:
    return Update(ManualUpdate.TAG, settings={CLASS: BY_HAND})


def moments(records: Iterable[Record], is_prompt: bool) -> Iterator[Moment]:
    """Each rank's come in order. With `is_prompt`, each optimizer step is a moment of its own,
    which comes at once and so lacks the records that follow it."""
    ranks: defaultdict[int, _Rank] = defaultdict(_Rank)
    most_open = 1 if is_prompt else LATE_STEPS
    for record in records:
        if is_prompt and not isinstance(record, Backward | Step | SkippedStep):
            continue
        rank = ranks[record.rank]
        rank.feed(record)
        while len(rank.open) > (0 if is_prompt and isinstance(record, Step) else most_open):
            yield _closed(rank.open.pop(min(rank.open)))
    for rank in ranks.values():
        yield from (_closed(rank.open[step]) for step in sorted(rank.open))


def _closed(moment: Moment) -> Moment:
    """Where an optimizer has stepped, a backward that fed no update does not count."""
    updates = moment.updates
    if len(updates) > 1 and any(update.name is not None for update in updates.values()):
        moment.updates = {t: u for t, u in updates.items() if u.written or u.name is not None}
    return moment
