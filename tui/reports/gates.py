"""`--fail-when` and `--expect`: conditions on a run's values that decide its exit status."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from engine.conditions import LoggedValues, Values, measured, names_in, parse_condition
from engine.records.base import Record, StepRecord
from engine.records.gates import GateResult, Kind, Status
from engine.records.loop import Backward, ManualUpdate, Step
from engine.records.run import UNWATCHED, Hello, RunEnded, Unchecked

from ..text import number

MAX_LISTED_NAMES = 50  # in the message about a name that never appeared
DIGITS = 7  # a value just past its limit should not read as the limit itself

KINDS: tuple[Kind, ...] = ("fail-when", "expect")


@dataclass(frozen=True)
class Gate:
    kind: Kind
    condition: str

    def result(self, status: Status, message: str, **where: Any) -> GateResult:
        return GateResult(
            kind=self.kind, condition=self.condition, status=status, message=message, **where
        )


class _Rank:
    """The values that one process has given."""

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self.steps: dict[str, int] = {}  # at which each of those came
        self._lasting: dict[str, float] = {}  # those that belong to no one optimizer
        self._last_step: dict[int, dict[str, float]] = {}  # by track
        self._logged = LoggedValues()

    def read(self, record: StepRecord) -> Values | None:
        """The values to test at this record, if it has brought any."""
        if isinstance(record, Backward | Step | ManualUpdate):
            news = self._measure(record)
        else:
            news = self._logged.read(record)
            self._lasting |= news
        if not news:
            return None
        self.latest |= news
        self.steps |= dict.fromkeys(news, record.step)
        return {**self._lasting, **news, "step": record.step}

    def last_values(self) -> list[dict[str, float]]:
        """For each optimizer of the last step. One that was retired earlier has no say."""
        owns = self._last_step.values() or [self.latest]
        return [{"step": 0, **self._lasting, **own} for own in owns]

    def _measure(self, record: Backward | Step | ManualUpdate) -> dict[str, float]:
        news = {name: value for name, value in measured(record).items() if value is not None}
        if isinstance(record, Step):
            if any(own["step"] != record.step for own in self._last_step.values()):
                self._last_step.clear()
            self._last_step[record.track] = news
        elif isinstance(record, Backward):
            # As on the charts, a microbatch's share and an overflow that a loss scale absorbs do
            # not count. Nor does a backward beside training, such as that of a saliency map.
            is_aside = bool(self._last_step) and not record.tracks
            charted = () if is_aside else {key[0] for key, _, _ in record.points()}
            if record.loss_scale is not None:
                news.pop("grad_norm", None)
            news = {name: news[name] for name in news if name == "step" or name in charted}
            if "saved_bytes" in news:
                self._lasting["saved_bytes"] = news["saved_bytes"]
            if "loss" in news:  # it is not finite, and the optimizer may never step again
                for track in self._last_step.keys() & record.tracks:
                    self._last_step[track] |= {"step": record.step, "loss": news["loss"]}
        return news


class Gates:
    """A sink. It must have each record before the reports that ask it for `results`."""

    def __init__(self, gates: Sequence[Gate] = ()) -> None:
        self.on_failure: Callable[[GateResult], None] = lambda result: None  # once for a gate
        self.keepers: list[Callable[[Record], None]] = []  # sinks that get the final results
        self.end: RunEnded | None = None
        # A NaN counts against the gate: `loss > 5` must not let a diverged run through.
        self._tests = {
            gate: parse_condition(gate.condition, on_nan=gate.kind == "fail-when") for gate in gates
        }
        self._failures: dict[Gate, GateResult] = {}
        self._ranks: defaultdict[int, _Rank] = defaultdict(_Rank)
        self._unwatched = False
        self._stage_start = 0  # the first step of the latest script
        self._distributed: set[int] = set()  # the ranks of a job that are watched from here

    def __call__(self, record: Record) -> None:
        if not self._tests:
            return
        if isinstance(record, StepRecord):
            if values := self._ranks[record.rank].read(record):
                self._test(record.rank, record.step, values)
        elif isinstance(record, Unchecked):
            self._unwatched |= record.key == UNWATCHED
        elif isinstance(record, Hello):
            self._stage_start = max(self._stage_start, record.first_step)
            if record.distributed:
                self._distributed.add(record.rank)
        elif isinstance(record, RunEnded):
            self.end = record
            for rank, values in self._last_values():  # with what was logged after the last step
                self._test(rank, int(values["step"]), values)
            for gate, result in zip(self._tests, self.results, strict=True):
                if result.status == "failed" and gate not in self._failures:
                    self.on_failure(result)
                for keep in self.keepers:
                    keep(result)

    @property
    def results(self) -> list[GateResult]:
        return [self._failures.get(gate) or self._final(gate) for gate in self._tests]

    def _test(self, rank: int, step: int, values: Values) -> None:
        for gate, holds in self._tests.items():
            if gate.kind == "fail-when" and gate not in self._failures and holds(values):
                self._failures[gate] = self._judged(gate, "failed", "held", step, rank, values)
                self.on_failure(self._failures[gate])

    def _last_values(self) -> Iterator[tuple[int, dict[str, float]]]:
        """A rank that only an earlier script had has no say."""
        ranks = [(rank, seen) for rank, seen in sorted(self._ranks.items()) if seen.latest]
        current = [pair for pair in ranks if max(pair[1].steps.values()) >= self._stage_start]
        for rank, seen in current or ranks:
            yield from ((rank, values) for values in seen.last_values())

    def _final(self, gate: Gate) -> GateResult:
        result = gate.result
        if self.end is None:
            return result("unknown", "the run's end is not known")
        if self.end.status == "failed":
            return result("skipped", "the script failed")
        if self._unwatched:
            return result("unknown", "the script was not watched in full")
        # A rank that lacks a name takes the lowest rank's value: often rank 0 alone logs.
        common: dict[str, float] = {}
        for _, seen in sorted(self._ranks.items()):
            common = seen.latest | common
        if missing := [name for name in names_in(gate.condition) if name not in common]:
            if self._distributed and 0 not in self._distributed:
                return result("skipped", f"{missing[0]} is left to rank 0, which is not seen here")
            return result("failed", _never_appeared(missing, sorted(common)))
        if gate.kind == "fail-when":
            return result("passed", "never held")
        return self._expectation(gate, common)

    def _expectation(self, gate: Gate, common: dict[str, float]) -> GateResult:
        last = [
            (rank, common | self._ranks[rank].latest | own) for rank, own in self._last_values()
        ]
        unmet = [(rank, values) for rank, values in last if not self._tests[gate](values)]
        rank, values = (unmet or last)[0]
        steps = self._ranks[rank].steps
        step = max(steps.get(name, int(values["step"])) for name in names_in(gate.condition))
        if unmet:
            return self._judged(gate, "failed", "did not hold in the end,", step, rank, values)
        return self._judged(gate, "passed", "held in the end,", step, rank, values)

    def _judged(
        self, gate: Gate, status: Status, what: str, step: int, rank: int, values: Values
    ) -> GateResult:
        named = {name: values.get(name) for name in names_in(gate.condition)}
        shown = [f"{name} = {number(named[name], DIGITS)}" for name in named if name != "step"]
        message = f"{what} at step {step}"
        if rank or len(self._ranks) > 1:
            message += f" on rank {rank}"
        if shown:
            message += f", with {', '.join(shown)}"
        return gate.result(status, message, step=step, rank=rank, values=named)


def _never_appeared(missing: list[str], seen: list[str]) -> str:
    text = f"{' and '.join(missing)} never appeared"
    if not seen:
        return f"{text}, nor did any other name: no training was seen"
    if near := get_close_matches(missing[0], seen, n=1):
        text += f" (did you mean {near[0]}?)"
    more = f", and {len(seen) - MAX_LISTED_NAMES:,} more" * (len(seen) > MAX_LISTED_NAMES)
    return f"{text}. These did: {', '.join(seen[:MAX_LISTED_NAMES])}{more}"
