import math
from dataclasses import dataclass

from ..bounded import BoundedDict
from ..records.loop import Step
from ..records.names import MAX_TRACKS
from ..records.schedules import OrphanedScheduler, RestartedSchedule, SchedulerPace
from .base import Context, Rule
from .superseding import Explained

# How near a schedule's length must be to the run's steps to have been meant as that. A length that
# may count epochs has to be nearer, since a run that stops early can meet it by chance.
NEAR_IN_BATCHES = 0.15
NEAR_IN_EPOCHS = 0.03
SLOW_PACE = 0.5  # moves for each optimizer step
EVERY_BATCH = 0.8
VANISHED = 1e-6  # of the peak rate; no schedule means to spend a run there
VANISHED_STEPS = 20
SAME_RATE = 1e-6  # relative


@dataclass(slots=True)
class _Rates:
    """The highest rate among a track's groups, over its steps."""

    steps: int = 0
    peak: float = 0.0
    low: float = math.inf
    vanished: int = 0  # steps in a row
    vanished_from: int = 0
    is_reported: bool = False
    per_batch: SchedulerPace | None = None  # its scheduler, if that moves on every step


class WrongSchedule(Rule):
    name = "wrong-schedule"
    summary = (
        "a scheduler runs at the wrong pace, drives a replaced optimizer, or starts again on a "
        "resume"
    )
    reads = (Step, SchedulerPace, OrphanedScheduler, RestartedSchedule)
    explanation = f"""\
The learning rate does not follow the schedule that the script built. The finding points at the line
that built the scheduler.

- **Too slow.** The schedule is as long as the run has optimizer steps, but it is stepped once an
  epoch, or never. Lightning does that unless its `interval` is `"step"`. This is judged when the
  run ends, for `OneCycleLR`, cosine, linear and polynomial decay, and transformers' schedules.
- **Too fast.** It is stepped on every batch, and the rate has been under {VANISHED:g} of its peak
  for most of the steps so far, and for {VANISHED_STEPS} at least. A rate of exactly 0 is `zero-lr`.
- **A replaced optimizer.** It is stepped again and again while its optimizer stands still, and
  another optimizer steps the same parameters at a rate that does not change.
- **A restart.** An optimizer's state is loaded from a run with the same base rate, and the
  scheduler counts from 0 again, at another rate than the saved one.

It stays quiet for a run that stops early, a cosine that cycles, a new phase with its own optimizer
and scheduler, and a resume that replays the scheduler's steps or sets `last_epoch`. Only subclasses
of torch's `LRScheduler` are seen.

A new warm-up that keeps the optimizer's moments on purpose looks like a restart: use
`--ignore wrong-schedule`.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._rates: BoundedDict[int, _Rates] = BoundedDict(MAX_TRACKS)

    def observe(self, record: Step | SchedulerPace | OrphanedScheduler | RestartedSchedule) -> None:
        if isinstance(record, Step):
            self._stepped(record)
        elif isinstance(record, SchedulerPace):
            self._paced(record)
        elif isinstance(record, OrphanedScheduler):
            self._orphaned(record)
        else:
            self._restarted(record)

    def _rates_of(self, track: int) -> _Rates:
        return self._rates.get(track) or self._rates.setdefault(track, _Rates())

    def _stepped(self, step: Step) -> None:
        rate = max(filter(None, step.lrs), default=0.0)
        rates = self._rates_of(step.track)
        rates.steps += 1
        rates.peak, rates.low = max(rates.peak, rate), min(rates.low, rate)
        pace = rates.per_batch
        if rate >= VANISHED * rates.peak:
            if rates.is_reported and pace:
                self.withdraw(("fast", pace.place))
            rates.vanished, rates.is_reported = 0, False
        elif rate > 0:
            rates.vanished_from = rates.vanished_from if rates.vanished else step.step
            rates.vanished += 1
            is_long = rates.vanished >= max(VANISHED_STEPS, rates.steps / 2)
            if pace and is_long and not rates.is_reported:
                rates.is_reported = True
                self._report_fast(pace, rates, rate)

    def _report_fast(self, pace: SchedulerPace, rates: _Rates, rate: float) -> None:
        self._report(
            "fast",
            pace,
            rates.vanished_from,
            f"{pace.scheduler} is stepped on every batch, and has brought the learning rate to "
            f"almost nothing by step {rates.vanished_from}.",
            [
                f"lr fell from {rates.peak:.3g} to {rate:.3g}",
                f"it was under {VANISHED:g} of that peak on {rates.vanished} of the first "
                f"{rates.steps} steps",
            ],
            "If the schedule counts epochs, call its step() once an epoch.",
        )

    def _paced(self, pace: SchedulerPace) -> None:
        rates, steps = self._rates_of(pace.track), pace.optimizer_steps
        if pace.moves >= EVERY_BATCH * steps:
            rates.per_batch = pace
        elif rates.per_batch and rates.per_batch.place == pace.place and not rates.is_reported:
            rates.per_batch = None
        if not (pace.is_last and pace.length and pace.moves < SLOW_PACE * steps):
            return
        if 2 * pace.quick_moves > pace.moves:  # it had the right pace for a part of the run
            return
        near = NEAR_IN_BATCHES if pace.counts_batches else NEAR_IN_EPOCHS
        # One that is never stepped may have given way to another schedule, or be `zero-lr`.
        has_other_cause = not pace.moves and (rates.low != rates.peak or not rates.peak)
        if abs(steps - pace.length) > near * pace.length or has_other_cause:
            return
        how = f"only once in {steps / (pace.moves + 1):.3g} of them" if pace.moves else "on none"
        self._report(
            "slow",
            pace,
            pace.step,
            f"{pace.scheduler} was built for {pace.length} steps, and the run had {steps}, but it "
            f"was stepped {how}.",
            [
                f"by the last optimizer step it had moved {pace.moves} times",
                f"lr stayed between {rates.low:.3g} and {rates.peak:.3g}",
            ],
            "Call the scheduler's step() after each optimizer step. Under Lightning, return it as "
            '{"scheduler": scheduler, "interval": "step"}.',
        )

    def _orphaned(self, record: OrphanedScheduler) -> None:
        if not record.moves:
            self.withdraw(("replaced", record.place))
            return
        optimizer, track = self.names.optimizer(record.track), self.names.tracks.get(record.track)
        built = f" built on line {track.place.line}" if track and track.place else ""
        evidence = [f"it was stepped {record.moves} times while its own optimizer stood still"]
        if record.lr is not None and record.scheduled_lr is not None:
            evidence.append(
                f"its rate is {record.scheduled_lr:.3g}; the one in use stays {record.lr:.3g}"
            )
        self._report(
            "replaced",
            record,
            record.step,
            f"{record.scheduler} drives an optimizer that does not step. The {optimizer}{built} "
            "steps the same parameters, with no schedule.",
            evidence,
            "Build the scheduler again with the new optimizer, or give the old optimizer the new "
            "parameters with add_param_group().",
        )

    def _restarted(self, record: RestartedSchedule) -> None:
        is_same_schedule = math.isclose(record.saved_initial_lr, record.base_lr, rel_tol=SAME_RATE)
        if not is_same_schedule or math.isclose(
            record.saved_lr, record.first_lr, rel_tol=SAME_RATE
        ):
            return
        where = f" on line {record.loaded_at.line}" if record.loaded_at else ""
        self._report(
            "restart",
            record,
            record.step,
            f"{self.names.optimizer(record.track)}'s state was restored, but {record.scheduler} "
            "starts again from its first step.",
            [
                f"the state loaded{where} had reached a rate of {record.saved_lr:.3g}, on a base "
                f"of {record.base_lr:.3g}",
                f"the scheduler's last_epoch is 0, where its rate is {record.first_lr:.3g}",
            ],
            "Save scheduler.state_dict() in the checkpoint, and load it too. If a new schedule is "
            "meant, use --ignore wrong-schedule.",
        )

    def _report(
        self,
        fault: str,
        record: SchedulerPace | OrphanedScheduler | RestartedSchedule,
        step: int,
        message: str,
        evidence: list[str],
        remedy: str,
    ) -> None:
        params = self.names.params_of(record.track)
        self.report(
            (fault, record.place),
            step,
            message,
            place=record.place,
            concerns=params,
            # Only the wrong pace explains why those weights stand still.
            explains=Explained(params if fault in ("fast", "slow") else frozenset()),
            subjects=[record.scheduler, self.names.optimizer(record.track)],
            evidence=evidence,
            remedy=remedy,
        )
