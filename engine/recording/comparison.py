"""Finds where two recorded runs part."""

import math
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..records.base import Record
from ..records.loop import Backward, ManualUpdate, SkippedStep, Step
from ..records.names import Names

Measured = Backward | Step | ManualUpdate | SkippedStep
RTOL = 1e-5  # a few float32 roundings: other data or other weights differ by far more
ATOL = 1e-8
MAX_WAITING = 20_000  # records of one run that the other has not matched yet
MAX_MICROBATCHES = 1_024
NAMING_STEPS = 10_000  # how far to read on, where columns were thinned, to name a parameter
_TOTALS = ("loss", "grad_norm", "delta_norm", "weight_norm")
_COLUMNS = {"grad_norms": "grad_norm", "delta_norms": "delta_norm", "weight_norms": "weight_norm"}


def _agree(a: float | None, b: float | None, rtol: float, atol: float) -> bool:
    """Missing agrees with missing, and NaN with NaN."""
    if a is None or b is None:
        return a is b
    return math.isclose(a, b, rel_tol=rtol, abs_tol=atol) or (math.isnan(a) and math.isnan(b))


class Difference(NamedTuple):
    quantity: str
    a: float | None
    b: float | None

    @property
    def relative(self) -> float:
        if self.a is None or self.b is None or not math.isfinite(self.a - self.b):
            return math.inf
        return abs(self.a - self.b) / max(abs(self.a), abs(self.b))


@dataclass
class Parting:
    step: int
    rank: int
    track: str | None = None
    totals: list[Difference] = field(default_factory=list)
    only_in: int | None = None  # the run (0 or 1) that has a record which the other lacks
    kind: str = ""  # that record's type
    parameter: str | None = None  # the one that differs most
    parameter_difference: Difference | None = None
    parameter_step: int | None = None  # later than `step` if that step's columns were thinned
    parameters: int = 0  # how many differ


class _Sample(NamedTuple):
    record: Measured
    names: list[str]  # as they stood then
    track: str | None


class _Run:
    def __init__(self, records: Iterable[Record], losses_only: bool) -> None:
        self.last_steps: dict[int, int] = {}  # by rank
        self.waiting: dict[Hashable, deque[_Sample]] = {}
        self.done = False
        self._names: dict[int, Names] = {}
        self._losses_only = losses_only
        self.samples = self._samples(records)

    def _samples(self, records: Iterable[Record]) -> Iterator[_Sample]:
        """An optimizer step stands for the backwards that fed it, however many they were."""
        unfed: dict[int, deque[_Sample]] = {}
        for record in records:
            names = self._names.get(record.rank) or self._names.setdefault(record.rank, Names())
            if not isinstance(record, Measured):
                names.observe(record)
                continue
            backwards = unfed.setdefault(record.rank, deque(maxlen=MAX_MICROBATCHES))
            if backwards and backwards[0].record.step < record.step:
                yield from backwards
                backwards.clear()
            params = () if self._losses_only else getattr(record, "params", ())
            track = names.track(record.track) if isinstance(record, Step | SkippedStep) else None
            sample = _Sample(record, [names.param(param) for param in params], track)
            if isinstance(record, Backward) and record.tracks:
                backwards.append(sample)
                continue
            if isinstance(record, Step):
                backwards.clear()
            yield sample
        for backwards in unfed.values():
            yield from backwards


def _identity(record: Measured) -> Hashable:
    within = record.microbatch if isinstance(record, Backward) else getattr(record, "track", None)
    return record.TAG, record.rank, record.step, within


class Comparison:
    """Reads both runs, only as far as it must. Times and logged values are not compared.

    With `losses_only`, a record that one run lacks is no difference either.
    """

    def __init__(
        self,
        a: Iterable[Record],
        b: Iterable[Record],
        rtol: float = RTOL,
        atol: float = ATOL,
        losses_only: bool = False,
    ) -> None:
        self.parting: Parting | None = None
        self.last_shared_step: int | None = None
        self._tolerance = rtol, atol
        self._losses_only = losses_only
        self._runs = _Run(a, losses_only), _Run(b, losses_only)
        self._named: Parting | None = None  # the first parting that names a parameter

    def read(self) -> "Comparison":
        """Another thread may look at `parting` and `last_shared_step` meanwhile."""
        self._read()
        if self.parting and self._named and not self.parting.parameter:
            for name in ("parameter", "parameter_difference", "parameter_step", "parameters"):
                setattr(self.parting, name, getattr(self._named, name))
        return self

    def last_step(self, side: int) -> int | None:
        """The last that was read of that run."""
        return max(self._runs[side].last_steps.values(), default=None)

    def read_to_the_end(self, side: int) -> bool:
        return self._runs[side].done

    def _read(self) -> None:
        runs = self._runs
        while not (runs[0].done and runs[1].done) and not self._settled():
            side = int((runs[0].done, len(runs[0].waiting)) > (runs[1].done, len(runs[1].waiting)))
            ours, theirs = runs[side], runs[1 - side]
            sample = next(ours.samples, None)
            if sample is None:
                ours.done = True
                continue
            record, identity = sample.record, _identity(sample.record)
            ours.last_steps[record.rank] = record.step
            if identity in theirs.waiting:
                other = _take(theirs, identity)
                self._compare(*((other, sample) if side else (sample, other)))
            elif theirs.done:
                self._unmatched(side, sample)
                if not theirs.waiting:
                    break
            else:
                ours.waiting.setdefault(identity, deque(maxlen=MAX_MICROBATCHES)).append(sample)
                if len(ours.waiting) > MAX_WAITING:
                    self._unmatched(side, _take(ours, next(iter(ours.waiting))))
        for side, run in enumerate(runs):
            for samples in run.waiting.values():
                self._unmatched(side, samples[0])

    def _settled(self) -> bool:
        """Whether every rank of both runs is past the parting."""
        if self.parting is None:
            return False
        margin = 1 if self._named or self._losses_only else NAMING_STEPS
        steps = (step for run in self._runs if not run.done for step in run.last_steps.values())
        return min(steps, default=0) > self.parting.step + margin

    def _unmatched(self, side: int, sample: _Sample) -> None:
        if not self._losses_only:
            record = sample.record
            kind = record.TAG
            self._note(Parting(record.step, record.rank, sample.track, only_in=side, kind=kind))

    def _compare(self, a: _Sample, b: _Sample) -> None:
        x, y = a.record, b.record
        totals = [
            Difference(name, getattr(x, name), getattr(y, name))
            for name in (_TOTALS[:1] if self._losses_only else _TOTALS)
            if hasattr(x, name)
        ]
        if isinstance(x, Step) and isinstance(y, Step) and not self._losses_only:
            totals += [Difference("lr", *pair) for pair in zip(x.lrs, y.lrs, strict=False)]
        parting = Parting(x.step, x.rank, a.track, [d for d in totals if self._differs(d)])
        if a.names and b.names:
            self._compare_columns(a, b, parting)
        if parting.totals or parting.parameter:
            self._note(parting)
        self.last_shared_step = max(x.step, self.last_shared_step or 0)

    def _compare_columns(self, a: _Sample, b: _Sample, parting: Parting) -> None:
        """The first quantity that differs decides, since it is the cause of those after it."""
        # The same model under other names lines up by position.
        renamed = len(a.names) == len(b.names) and set(a.names).isdisjoint(b.names)
        for column, quantity in _COLUMNS.items():
            first, second = getattr(a.record, column, []), getattr(b.record, column, [])
            if first == second and a.names == b.names:
                continue
            ours = dict(zip(_numbered(a.names), first, strict=False))
            theirs = dict(zip(_numbered(a.names if renamed else b.names), second, strict=False))
            pairs = {
                key: Difference(quantity, ours.get(key), theirs.get(key)) for key in ours | theirs
            }
            differing = {key: pair for key, pair in pairs.items() if self._differs(pair)}
            if differing:
                worst = max(differing, key=lambda key: differing[key].relative)
                parting.parameter, parting.parameter_difference = worst[0], differing[worst]
                parting.parameter_step, parting.parameters = parting.step, len(differing)
                return

    def _differs(self, difference: Difference) -> bool:
        rtol, atol = self._tolerance
        # A learning rate is a setting, and may well be below any sensible `atol`.
        return not _agree(
            difference.a, difference.b, rtol, 0 if difference.quantity == "lr" else atol
        )

    def _note(self, parting: Parting) -> None:
        if self.parting is None or parting.step < self.parting.step:
            self.parting = parting
        if parting.parameter and (self._named is None or parting.step < self._named.step):
            self._named = parting


def _take(run: _Run, identity: Hashable) -> _Sample:
    samples = run.waiting[identity]
    if len(samples) == 1:
        del run.waiting[identity]
    return samples.popleft()


def _numbered(names: list[str]) -> Iterator[tuple[str, int]]:
    """Tells apart the tensors that share a name."""
    seen: dict[str, int] = {}
    for name in names:
        seen[name] = seen.get(name, 0) + 1
        yield name, seen[name]
