"""Where a run stands."""

from collections import deque
from dataclasses import dataclass, replace
from typing import Literal

from ..records.base import Record
from ..records.logs import AwaitedNames, PlannedSteps
from ..records.loop import Backward, Params, SkippedStep, Step
from ..records.run import Hello, Paused, Resumed, RunEnded, RunStarted, Stopping

State = Literal["starting", "running", "paused", "finished", "failed", "stopped"]
MAX_MICROBATCHES = 1_024
RATE_SAMPLES = 20
RATE_INTERVAL_S = 0.25  # between samples, so a fast run's rate is over some five seconds
MAX_DEVICES = 16
# The best first. A bar's pace has been measured, while a schedule may be of the wrong length.
PLAN_SOURCES = ("trainer", "lightning", "tqdm", "scheduler")
_ENDINGS: dict[str, State] = {"completed": "finished", "failed": "failed", "stopped": "stopped"}


@dataclass(frozen=True)
class RunState:
    state: State = "starting"
    step: int | None = None  # None before the first backward or pause
    first_step: int | None = None
    microbatch: int = 0  # backwards done in this step
    microbatches: int | None = None  # in the step before
    steps_per_s: float | None = None
    total_steps: int | None = None
    # Where the trainer counts from elsewhere, as on a resume: the steps it has done, and its total.
    script_step: int | None = None
    script_total: int | None = None
    progress: float | None = None  # 0 to 1
    time_left_s: float | None = None
    pause: Paused | None = None
    stopping: str = ""  # why the probe has told the script to end
    awaited: tuple[str, ...] = ()  # names in the break condition that are not logged so far
    devices: tuple[str, ...] = ()  # where the weights are
    estimates_saved_bytes: bool = False  # it has, in some step
    argv: tuple[str, ...] = ()  # of the script that trains, which a launcher may have started
    run: RunStarted | None = None
    end: RunEnded | None = None


class Progress:
    """Of one rank."""

    def __init__(self) -> None:
        self.step: int | None = None
        self.first_step: int | None = None
        self.pause: Paused | None = None
        self.stopping = ""
        self.argv: tuple[str, ...] = ()
        self.devices: dict[str, None] = {}
        self.backwards: deque[Backward] = deque(maxlen=MAX_MICROBATCHES)  # of this step
        self._plans: dict[str, PlannedSteps] = {}
        self._awaited: tuple[str, ...] = ()
        self._microbatch = 0
        self._microbatches: int | None = None
        self._stepped = self._estimates_saved_bytes = False
        self._times: deque[tuple[int, float]] = deque(maxlen=RATE_SAMPLES)
        self._latest_time: tuple[int, float] | None = None

    def feed(self, record: Record) -> None:
        if isinstance(record, Backward):
            self._enter(record.step, record.time_s)
            self.pause = None
            self._microbatch = record.microbatch + 1
            self._estimates_saved_bytes |= record.saved_estimated
            self.backwards.append(replace(record, params=[], grad_norms=[]))
        elif isinstance(record, Step | SkippedStep):
            self._enter(record.step, getattr(record, "time_s", None))
            self.pause, self._stepped = None, True
        elif isinstance(record, Paused):
            self._enter(record.step, None)
            self.pause, self._microbatch = record, record.microbatch
        elif isinstance(record, Resumed):
            self.pause = None
        elif isinstance(record, Hello):  # it may be a launcher's next script
            self.argv, self.stopping = tuple(record.argv), ""
            self._plans.clear()
        elif isinstance(record, Stopping):
            self.stopping = record.reason
        elif isinstance(record, PlannedSteps) and record.source in PLAN_SOURCES:
            self._plans[record.source] = record
        elif isinstance(record, AwaitedNames):
            self._awaited = tuple(record.names)
        elif isinstance(record, Params) and len(self.devices) < MAX_DEVICES:
            self.devices.update((info.device, None) for info in record.params)

    def began_by(self, step: int) -> None:
        if self.first_step is None or step < self.first_step:
            self.first_step = step

    def _enter(self, step: int, time_s: float | None) -> None:
        if self.step is None or step > self.step:
            self.began_by(step)
            self._microbatches = self._microbatch or None
            self.step, self._microbatch, self._stepped = step, 0, False
            self.backwards.clear()
        if time_s is not None and (self._latest_time is None or step > self._latest_time[0]):
            self._latest_time = step, time_s
            if not self._times or time_s - self._times[-1][1] >= RATE_INTERVAL_S:
                self._times.append(self._latest_time)

    def _rate(self) -> float | None:
        if self._latest_time is None:
            return None
        (first, start_s), (last, end_s) = self._times[0], self._latest_time
        return (last - first) / (end_s - start_s) if end_s > start_s else None

    def _plan(self) -> tuple[int | None, int]:
        """The total by the best plan that the run has not outlasted, and its count's lead."""
        for plan in filter(None, map(self._plans.get, PLAN_SOURCES)):
            lead = 0 if plan.script_step is None else plan.script_step - plan.step
            if plan.total_steps and (self.step or 0) + lead < plan.total_steps:
                return plan.total_steps - lead, lead
        return None, 0

    def state(
        self, run: RunStarted | None, end: RunEnded | None, limit: int | None, cut: bool
    ) -> RunState:
        """`limit` is that of --max-steps."""
        state: State = "starting" if self.step is None else "running"
        if end or cut:
            state = _ENDINGS[end.status] if end else "stopped"
        elif self.pause:
            state = "paused"
        rate, progress, left_s = self._rate(), None, None
        planned, lead = self._plan()
        total = min(filter(None, (limit, planned)), default=None)
        done = (self.step or 0) + self._stepped
        if total and self.step is not None and self.step < total:
            progress = (done + lead) / (total + lead) if total == planned else done / total
            left_s = (total - done) / rate if rate and not (end or cut) else None
        return RunState(
            state=state,
            step=self.step,
            first_step=self.first_step,
            microbatch=self._microbatch,
            microbatches=self._microbatches,
            steps_per_s=rate,
            total_steps=total,
            script_step=done + lead if lead else None,
            script_total=planned + lead if planned and lead else None,
            progress=progress,
            time_left_s=left_s,
            pause=self.pause if state == "paused" else None,
            stopping=self.stopping,
            awaited=self._awaited,
            devices=tuple(self.devices),
            argv=self.argv or tuple(run.argv if run else ()),
            estimates_saved_bytes=self._estimates_saved_bytes,
            run=run,
            end=end,
        )
