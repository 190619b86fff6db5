from dataclasses import dataclass

from ..bounded import BoundedDict
from ..records.loop import Step
from ..records.names import MAX_TRACKS
from .base import Context, Rule

ZERO_STEPS = 8  # a schedule may touch zero, or end a few steps early
ZERO_STEPS_FROM_START = 20  # a warm-up starts there


@dataclass(slots=True)
class _Schedule:
    was_positive: bool = False
    first_zero_step: int = 0
    zero_steps: int = 0


class ZeroLr(Rule):
    name = "zero-lr"
    summary = "the schedule ran out"
    reads = (Step,)
    superseded_by = ("non-finite", "wrong-schedule")
    explanation = f"""\
The learning rate of every group was zero or negative for {ZERO_STEPS} steps in a row
({ZERO_STEPS_FROM_START} if it was never positive), while gradients kept coming. The usual cause
is a schedule whose length is shorter than the run, or a warm-up whose scheduler never steps.

It stays quiet for one group held at zero, and for optimizers that move the weights without `lr`.
The finding is withdrawn if the rate rises again.

Derive the schedule's length from `len(loader)`, and step it as often as that length assumes.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._schedules: BoundedDict[int, _Schedule] = BoundedDict(MAX_TRACKS)

    def observe(self, record: Step) -> None:
        rates = [rate for rate in record.lrs if rate is not None]
        if not rates or not record.grad_norm:
            return
        schedule = self._schedules.setdefault(record.track, _Schedule())
        name, top = self.names.track(record.track), max(rates)
        if top > 0 or (top == 0 and record.delta_norm and not schedule.was_positive):
            if schedule.zero_steps >= ZERO_STEPS:
                self.withdraw(name)
            schedule.was_positive, schedule.zero_steps = schedule.was_positive or top > 0, 0
            return
        if not schedule.zero_steps:
            schedule.first_zero_step = record.step
        schedule.zero_steps += 1
        if schedule.zero_steps >= (ZERO_STEPS if schedule.was_positive else ZERO_STEPS_FROM_START):
            optimizer, track = (
                self.names.optimizer(record.track),
                self.names.tracks.get(record.track),
            )
            effect = "negative, so it climbs the loss" if top < 0 else "0, so it learns nothing"
            self.report(
                name,
                schedule.first_zero_step,
                f"From step {schedule.first_zero_step}, {optimizer}'s learning rate is {effect}.",
                place=track.place if track else None,
                concerns=self.names.params_of(record.track),
                subjects=[optimizer],
                evidence=[f"lr is {top:g} or less in every group, on {schedule.zero_steps} steps"],
                remedy="Make the schedule as long as the run."
                if schedule.was_positive
                else "Call the scheduler's step(), so that the warm-up advances.",
            )
