from dataclasses import dataclass, field

from ..bounded import BoundedDict
from ..records.evidence import IdleParams
from ..records.loop import Backward, Step
from ..records.names import MAX_TRACKS
from .base import Context, Rule

IDLE_STEPS = 20
# What takes turns at random may wait long for its next. So a wait that has ended in time adds this
# many times its length to the patience.
PATIENCE_TIMES = 3


@dataclass(slots=True)
class _Idleness:
    """One track's."""

    steps: int = 0  # those with backwards
    backwards_seen: int = 0
    # For each idle parameter whose module runs: the `steps` and the run's step when that began.
    since: dict[int, tuple[int, int]] = field(default_factory=dict)
    longest_waits: dict[int, int] = field(default_factory=dict)  # that have ended in time
    never_reached: set[int] = field(default_factory=set)
    first_step: int = 0
    deadline: int = IDLE_STEPS  # in `steps`, for those never reached
    reported: set[int] = field(default_factory=set)

    def patience(self, param: int) -> int:
        return IDLE_STEPS + PATIENCE_TIMES * self.longest_waits.get(param, 0)


class NoGradient(Rule):
    name = "no-gradient"
    summary = "a parameter is optimized and never gets a gradient"
    reads = (IdleParams, Backward, Step)
    superseded_by = ("non-finite", "not-optimized")
    explanation = f"""\
A parameter that requires grad and is in an optimizer was reached by no backward for {IDLE_STEPS}
steps. Usual causes are `detach()` or `no_grad()` on its only path to the loss, a layer that the
forward never uses, and a reentrant checkpoint none of whose inputs requires grad.

A parameter that has had gradients counts only while its module still runs, so idle experts and the
heads of other tasks stay quiet. A parameter gets longer if it has come back from a shorter wait, or
while others are still having their first turn. Also quiet are frozen parameters, a `.grad` assigned
by hand, and the spare parts of a library's pretrained model, such as BERT's pooler, up to a tenth
of its trainable weights. The finding is withdrawn if the gradients come later.

Follow the parameter's path to the loss. If it is meant to stay fixed, set `requires_grad` to False.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tracks: BoundedDict[int, _Idleness] = BoundedDict(MAX_TRACKS)
        self._backwards = 0

    def observe(self, record: IdleParams | Backward | Step) -> None:
        if isinstance(record, Backward):
            self._backwards += 1
            return
        is_first = record.track not in self._tracks
        state = self._tracks.setdefault(record.track, _Idleness())
        if isinstance(record, IdleParams):
            self._changed(state, record, is_first)
        elif state.backwards_seen != self._backwards:
            state.backwards_seen = self._backwards
            state.steps += 1
            due = {p for p, (at, _) in state.since.items() if state.steps - at == state.patience(p)}
            if state.steps == state.deadline:
                due |= state.never_reached
            if due and (due := due - (state.reported & state.never_reached)):
                self._report(state, sorted(due), record)

    def _changed(self, state: _Idleness, record: IdleParams, is_first: bool) -> None:
        idle = set(record.params)
        if is_first:
            state.never_reached, state.first_step = idle, record.step
        elif not state.never_reached <= idle:
            state.never_reached = state.never_reached & idle
            for each in self._tracks.values():  # each head may have an optimizer of its own
                each.deadline = IDLE_STEPS + PATIENCE_TIMES * each.steps
        for param in state.since.keys() - idle - state.reported:
            waited = state.steps - state.since[param][0]
            state.longest_waits[param] = max(state.longest_waits.get(param, 0), waited)
        state.since = {p: state.since.get(p, (state.steps, record.step)) for p in record.called}
        if state.reported:
            state.reported &= idle
            if not state.reported:
                self.withdraw(self.names.track(record.track))

    def _report(self, state: _Idleness, params: list[int], step: Step) -> None:
        state.reported.update(params)
        track = self.names.tracks.get(step.track)
        span = f"{state.patience(params[0])} steps, though their modules still ran"
        if state.never_reached.issuperset(params):
            span = f"{state.steps} steps"
        self.report(
            self.names.track(step.track),
            state.first_step if params[0] in state.never_reached else state.since[params[0]][1],
            f"{self.names.optimizer(step.track)} holds {self.listed(params)}, "
            "which no gradient reaches.",
            place=track.place if track else None,
            params=params,
            evidence=[f"no backward reached them in {span}"],
            remedy="Look for detach(), no_grad() or a reentrant checkpoint between them and the "
            "loss, or set requires_grad=False.",
        )
