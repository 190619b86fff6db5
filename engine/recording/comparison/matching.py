"""Lines up the steps of two runs, and finds the first at which they part."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from ...bounded import BoundedDict
from ...records.base import Record
from ...records.loop import ManualUpdate, SkippedStep, Step
from .causes import Cause, Tracer, furthest, setting_cause
from .differences import (
    ATOL,
    RTOL,
    Difference,
    Stage,
    differ,
    in_losses,
    in_results,
    in_starts,
    in_update,
    paired_updates,
)
from .moments import Moment, Update, moments
from .setups import SetUp, in_setups

MAX_WAITING = 20_000  # steps of one run that the other has not matched yet
FURTHER_STEPS = 10_000  # read after the parting, for results and to get past thinned columns
SETTINGS_STEPS = 256  # within which an optimizer's settings are read again
MAX_RESULTS = 1_024
_OF_AN_UPDATE = (Stage.LOSS, Stage.GRADIENT, Stage.UPDATE)
_KINDS = {
    Step.TAG: "an optimizer step",
    SkippedStep.TAG: "a skipped step",
    ManualUpdate.TAG: "a manual update",
}


@dataclass
class Parting:
    """The first step at which the runs leave the tolerance."""

    step: int
    rank: int
    cause: Cause
    track: str | None = None
    differences: list[Difference] = field(default_factory=list)  # of the first update that has any
    only_in: int | None = None  # the run (0 or 1) that has something here which the other lacks
    what: str = ""  # such as "a skipped step"
    # The parameter that is furthest apart, and its step: a later one if columns were thinned here.
    parameter: tuple[Difference, int] | None = None
    settings: list[tuple[dict[str, str], dict[str, str]]] = field(default_factory=list)

    @property
    def order(self) -> tuple[int, float, bool]:
        """Of the ranks that part in one step, the first may have passed it on to the others."""
        stage = self.differences[0].stage if self.differences else Stage.LOSS + 0.5
        return self.step, stage, self.cause.kind == "unknown"


class _Run:
    def __init__(self, records: Iterable[Record], losses_only: bool) -> None:
        self.setup = SetUp()
        self.moments = moments(self.setup.noting(records), is_prompt=losses_only)
        self.last_steps: dict[int, int] = {}  # by rank
        self.waiting: defaultdict[int, deque[Moment]] = defaultdict(deque)  # by rank
        self.waiting_count = 0
        self.done = False

    def take(self, rank: int) -> Moment:
        self.waiting_count -= 1
        return self.waiting[rank].popleft()


class Comparison:
    """Reads both runs, only as far as it must.

    With `losses_only`, nothing else is compared, and a step that one run lacks is no difference.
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
        # The evaluation losses and logged values that differed when last compared, with the step.
        self.results: BoundedDict[str, tuple[Difference, int]] = BoundedDict(MAX_RESULTS)
        self._tolerance = rtol, atol
        self._losses_only = losses_only
        self._runs = _Run(a, losses_only), _Run(b, losses_only)
        self._tracers: defaultdict[int, Tracer] = defaultdict(lambda: Tracer(rtol, atol))

    def read(self) -> "Comparison":
        """Another thread may look at `parting` and `last_shared_step` meanwhile."""
        first, second = runs = self._runs
        while not (first.done and second.done) and not self._is_settled():
            side = int((first.done, first.waiting_count) > (second.done, second.waiting_count))
            if moment := next(runs[side].moments, None):
                self._add(side, moment)
            else:
                runs[side].done = True
        for side, run in enumerate(runs):
            for moment in (moment for waiting in run.waiting.values() for moment in waiting):
                self._unmatched(side, moment)
        return self

    def last_step(self, side: int) -> int | None:
        """The last that was read of that run."""
        return max(self._runs[side].last_steps.values(), default=None)

    def read_to_the_end(self, side: int) -> bool:
        return self._runs[side].done

    def setups(self) -> list[Difference]:
        return in_setups(self._runs[0].setup, self._runs[1].setup)

    def harmless(self) -> Cause | None:
        """For runs that do not part: the first thing that differs all the same."""
        suspects = filter(None, (tracer.suspect for tracer in self._tracers.values()))
        return min(suspects, key=lambda cause: cause.step, default=None)

    def _is_settled(self) -> bool:
        """Whether every rank of both runs is far enough past the parting."""
        if self.parting is None:
            return False
        is_over = any(run.done and not run.waiting_count for run in self._runs)
        margin = 1 if self._losses_only or is_over else FURTHER_STEPS
        steps = (step for run in self._runs if not run.done for step in run.last_steps.values())
        return min(steps, default=0) > self.parting.step + margin

    def _add(self, side: int, moment: Moment) -> None:
        ours, theirs, rank = self._runs[side], self._runs[1 - side], moment.rank
        if moment.updates:
            ours.last_steps[rank] = moment.step
        others = theirs.waiting[rank]
        while others and others[0].step < moment.step:
            self._unmatched(1 - side, theirs.take(rank))
        if others and others[0].step == moment.step:
            other = theirs.take(rank)
            self._compare(*((other, moment) if side else (moment, other)))
        elif others or theirs.done:
            self._unmatched(side, moment)
        else:
            ours.waiting[rank].append(moment)
            ours.waiting_count += 1
            if ours.waiting_count > MAX_WAITING:
                self._unmatched(side, ours.take(rank))

    def _unmatched(self, side: int, moment: Moment) -> None:
        if moment.updates and not self._losses_only:
            self._note(_lack(side, moment, next(iter(moment.updates.values()))))

    def _compare(self, a: Moment, b: Moment) -> None:
        results = [] if self._losses_only else self._compare_results(a, b)
        parting = self.parting
        if parting and a.step > parting.step:
            if a.rank == parting.rank and not self._losses_only:
                self._look_further(parting, a, b)
            return
        pairs = paired_updates(a, b)
        found = list(in_starts(a, b, trained_only=True)) if a.starts else []
        for turn, (x, y) in enumerate(pairs):
            if x and y:
                found += (in_losses if self._losses_only else in_update)(x, y, turn)
        found += results
        beyond = [each for each in found if each.exceeds(*self._tolerance)]
        tracer = self._tracers[a.rank]
        tracer.feed(a, b, found, parts=bool(beyond))
        if beyond:
            self._note(_parting(a, pairs, beyond, tracer.cause(a.step)))
        elif not self._losses_only:
            self._compare_kinds(a, pairs)
        if a.updates and b.updates:
            self.last_shared_step = max(a.step, self.last_shared_step or 0)

    def _compare_results(self, a: Moment, b: Moment) -> list[Difference]:
        found = []
        for each, is_result in in_results(a, b) if a.evaluations or a.logged else ():
            self.results.pop(each.quantity, None)
            if differ(each.a, each.b):
                if each.exceeds(*self._tolerance):
                    self.results[each.quantity] = each, a.step
                if is_result:
                    found.append(each)
        return found

    def _compare_kinds(self, a: Moment, pairs: list[tuple[Update | None, Update | None]]) -> None:
        for x, y in pairs:
            if not (x and y):
                self._note(_lack(int(x is None), a, x or y))
            elif x.kind != y.kind and {x.kind, y.kind} != {Step.TAG, ManualUpdate.TAG}:
                side = int(y.kind == SkippedStep.TAG or x.kind not in _KINDS)
                parting = _lack(side, a, (x, y)[side])
                if x.loss_scale != y.loss_scale and SkippedStep.TAG in (x.kind, y.kind):
                    scales = Difference("", x.loss_scale, y.loss_scale)
                    text = f"The loss scales differ at step {a.step}"
                    parting.cause = Cause("gradient", a.step, "loss_scale", text, scales)
                self._note(parting)

    def _look_further(self, parting: Parting, a: Moment, b: Moment) -> None:
        """For what the recordings lacked at the parting itself."""
        pairs = [(x, y) for x, y in paired_updates(a, b) if x and y]
        if not parting.parameter and parting.differences and parting.order[1] < Stage.RESULT:
            found = (each for x, y in pairs for each in in_update(x, y, 0) if each.parameter)
            if beyond := [each for each in found if each.exceeds(*self._tolerance)]:
                parting.parameter = furthest(beyond), a.step
        if a.step - parting.step > SETTINGS_STEPS:
            parting.settings = []
        for (x, y), (was_x, was_y) in zip(pairs, parting.settings, strict=False):
            for name, value in x.settings.items():
                other, was = y.settings.get(name, value), was_x.get(name)
                # One that changes in both runs may be a count, or follow from the weights.
                if value != other and was == was_y.get(name) and was in (value, other):
                    when = f"when they are next read, at step {a.step}"
                    cause = setting_cause(Difference(name, value, other), parting.cause.step, when)
                    parting.cause, parting.settings = cause, []
                    return

    def _note(self, parting: Parting) -> None:
        if self.parting is None or parting.order < self.parting.order:
            self.parting = parting


def _parting(
    a: Moment,
    pairs: list[tuple[Update | None, Update | None]],
    beyond: list[Difference],
    cause: Cause,
) -> Parting:
    first = beyond[0]
    stages = _OF_AN_UPDATE if first.stage in _OF_AN_UPDATE else (first.stage,)
    own = [each for each in beyond if each.turn == first.turn and each.stage in stages]
    update = pairs[first.turn][0] if first.stage in _OF_AN_UPDATE else None
    parting = Parting(a.step, a.rank, cause, update.name if update else None, own)
    if named := [each for each in own if each.parameter]:
        parting.parameter = furthest(named), a.step
    if cause.kind == "optimizer" and not cause.evidence:  # it names no setting
        parting.settings = [(x.settings, y.settings) for x, y in pairs if x and y]
    return parting


def _lack(side: int, moment: Moment, update: Update | None) -> Parting:
    assert update
    cause = Cause("unknown", moment.step, None, "")
    what = _KINDS.get(update.kind, "a backward")
    return Parting(moment.step, moment.rank, cause, update.name, only_in=side, what=what)
