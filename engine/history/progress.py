"""Where a run stands."""

from collections import deque
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from ..records.base import Record
from ..records.loop import Backward, Params, SkippedStep, Step
from ..records.run import Paused, Resumed, RunEnded, RunStarted, Stopping

State = Literal["starting", "running", "paused", "finished", "failed", "stopped"]
MAX_MICROBATCHES = 1_024
RATE_SAMPLES = 20
RATE_INTERVAL_S = 0.25  # between samples, so a fast run's rate is over some five seconds
MAX_DEVICES = 16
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
    progress: float | None = None  # 0 to 1
    time_left_s: float | None = None
    pause: Paused | None = None
    stopping: str = ""  # why the probe has told the script to end
    devices: tuple[str, ...] = ()  # where the weights are
    run: RunStarted | None = None
    end: RunEnded | None = None


class Progress:
    """Of one rank."""

    def __init__(self) -> None:
        self.step: int | None = None
        self.first_step: int | None = None
        self.pause: Paused | None = None
        self.stopping = ""
        self.devices: dict[str, None] = {}
        self.backwards: deque[Backward] = deque(maxlen=MAX_MICROBATCHES)  # of this step
        self._microbatch = 0
        self._microbatches: int | None = None
        self._stepped = False
        self._times: deque[tuple[int, float]] = deque(maxlen=RATE_SAMPLES)
        self._latest_time: tuple[int, float] | None = None

    def feed(self, record: Record) -> None:
        if isinstance(record, Backward):
            self._enter(record.step, record.time_s)
            self.pause = None
            self._microbatch = record.microbatch + 1
            self.backwards.append(replace(record, params=[], grad_norms=[]))
        elif isinstance(record, Step | SkippedStep):
            self._enter(record.step, getattr(record, "time_s", None))
            self.pause, self._stepped = None, True
        elif isinstance(record, Paused):
            self._enter(record.step, None)
            self.pause, self._microbatch = record, record.microbatch
        elif isinstance(record, Resumed):
            self.pause = None
        elif isinstance(record, Stopping):
            self.stopping = record.reason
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

    def state(
        self, run: RunStarted | None, end: RunEnded | None, total: int | None, cut: bool
    ) -> RunState:
        state: State = "starting" if self.step is None else "running"
        if end or cut:
            state = _ENDINGS[end.status] if end else "stopped"
        elif self.pause:
            state = "paused"
        rate, progress, left_s = self._rate(), None, None
        if total and self.step is not None and self.step < total:
            done = self.step + self._stepped
            progress = done / total
            left_s = (total - done) / rate if rate and not (end or cut) else None
        return RunState(
            state=state,
            step=self.step,
            first_step=self.first_step,
            microbatch=self._microbatch,
            microbatches=self._microbatches,
            steps_per_s=rate,
            total_steps=total,
            progress=progress,
            time_left_s=left_s,
            pause=self.pause if state == "paused" else None,
            stopping=self.stopping,
            devices=tuple(self.devices),
            run=run,
            end=end,
        )
