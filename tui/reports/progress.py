"""What a headless log says of a run as it goes: setups, steps, evaluations and spikes."""

import sys
from collections.abc import Callable

from engine.history.progress import Progress
from engine.records.base import Record
from engine.records.evaluations import EvaluationPass
from engine.records.logs import PlannedSteps
from engine.records.loop import Backward, ManualUpdate, Params, Step, Track
from engine.records.names import Names
from engine.records.run import Hello, RunEnded, RunStarted
from engine.records.setup import Setup
from engine.records.spikes import Spike
from engine.rules.stages import script_name

from .. import wording
from ..text import byte_size, clipped_from, duration, number

MAX_TRACKS_A_STEP = 4  # an optimizer for each parameter must not fill the log
MAX_MODELS = 3  # nor a model for each test
MAX_SETUP_CHANGES = 5
MAX_SPIKES = 5
MAX_PASSES_A_STEP = 4
MAX_SCRIPTS = 20  # a sweep's later trials are not announced
FIRST_EVALUATIONS = 10  # these are all shown, and after them one for each line of progress
_OF_ONE_RANK = (
    Backward | Step | ManualUpdate | Params | Track | Setup | EvaluationPass | PlannedSteps
)


class ProgressLog:
    """A sink. Steps are shown every `every`: by default at 0, 1, 2, 5, 10, 20, 50 and so on. With 0
    it says nothing at all."""

    def __init__(self, say: Callable[[str], None], every: int | None) -> None:
        self._say, self._every = say, every
        self._run: RunStarted | None = None
        self._spikes = 0
        self._stages: set[int] = set()  # of the scripts that have been announced
        self._start_afresh(0)

    def _start_afresh(self, first_step: int) -> None:
        self._first_step = first_step
        self._unannounced: dict[int, Hello] = {}  # by rank
        self._names = Names()
        self._progress = Progress()
        self._rank: int | None = None  # the first to be heard from stands for all
        self._step = -1
        self._updates: list[Step] = []
        self._backward: Backward | None = None
        self._manual: ManualUpdate | None = None
        self._models: set[str] = set()  # that have been described
        self._batch_lines: list[tuple[str, str]] = []
        self._setup_changes = 0
        self._evaluations = 0
        self._evaluation_is_due = self._shows_passes = False
        self._evaluated_at, self._passes = -1, 0
        self._unshown: list[EvaluationPass] = []

    def __call__(self, record: Record) -> None:
        if self._every == 0:
            return
        if isinstance(record, RunStarted):
            self._run = record
        elif isinstance(record, RunEnded):
            self._close_step(last=True)
            self._show_evaluations()
        elif isinstance(record, Hello):
            self._meet(record)
        elif isinstance(record, Spike):
            self._spike(record)
        elif isinstance(record, _OF_ONE_RANK):
            if hello := self._unannounced.pop(record.rank, None):
                self._announce(hello)
            if self._rank is None:
                self._rank = record.rank
            if record.rank == self._rank:
                self._take(record)

    def _meet(self, hello: Hello) -> None:
        """A script that follows another is logged as if it ran alone, with the run's steps."""
        if hello.first_step > self._first_step and len(self._stages) < MAX_SCRIPTS:
            self._close_step(last=True)
            self._show_evaluations()
            self._start_afresh(hello.first_step)
        self._unannounced[hello.rank] = hello

    def _announce(self, hello: Hello) -> None:
        if hello.stage in self._stages or len(self._stages) >= MAX_SCRIPTS:
            return
        self._stages.add(hello.stage)
        is_elsewhere = hello.python != sys.executable
        if hello.argv and (
            hello.stage or is_elsewhere or (self._run and hello.argv != self._run.argv)
        ):
            parts = [f"watching {script_name(hello.argv)}"]
            parts += [f"from step {hello.first_step}"] * (hello.first_step > 0)
            parts += [f"as rank {hello.rank}"] * (hello.rank > 0 and not hello.distributed)
            parts += [f"({hello.python}, torch {hello.torch_version})"] * is_elsewhere
            self._say(" ".join(parts))

    def _take(self, record: Record) -> None:
        self._names.observe(record)
        if isinstance(record, Backward | Step) and record.step != self._step:
            self._close_step(last=False)
            self._step = record.step
        self._progress.feed(record)
        if isinstance(record, Backward):
            self._backward = record
        elif isinstance(record, Step) and len(self._updates) < MAX_TRACKS_A_STEP:
            self._updates.append(record)
            if self._due():
                self._show_update(record)
        elif isinstance(record, ManualUpdate):
            self._manual = record
        elif isinstance(record, Setup):
            self._setup(record)
        elif isinstance(record, EvaluationPass) and record.loss is not None:
            self._evaluation(record)

    def _due(self) -> bool:
        if self._every:
            return self._step % self._every == 0
        return str(self._step - self._first_step).rstrip("0") in ("", "1", "2", "5")

    def _close_step(self, last: bool) -> None:
        """A step without an optimizer is shown once it is over, and so is a run's last step."""
        due = self._due()
        if last and not due:
            for update in self._updates:
                self._show_update(update)
        if self._backward and not self._updates and (due or last):
            self._show_backward(self._backward)
        self._updates, self._backward = [], None

    def _show_update(self, update: Step) -> None:
        parts = [f"step {update.step}"]
        if len(self._names.tracks) > 1:
            parts.append(self._names.track(update.track))
        parts.append(f"loss {number(update.loss, 4)}  grad_norm {number(update.grad_norm)}")
        if before := clipped_from(update.grad_norm_before_clip, update.grad_norm):
            parts[-1] += f" (clipped from {before})"
        parts.append(f"delta_norm {number(update.delta_norm, estimated=update.delta_estimated)}")
        if update.lrs:
            parts.append(f"lr {number(update.lrs[0])}")
        if update.step_s is not None:
            parts.append(f"{duration(update.step_s)}/step")
        self._show_step(parts)

    def _show_backward(self, backward: Backward) -> None:
        parts = [f"step {backward.step}  loss {number(backward.loss, 4)}"]
        parts.append(f"grad_norm {number(backward.grad_norm)}")
        if (manual := self._manual) and manual.step == backward.step:
            parts.append(
                f"delta_norm {number(manual.delta_norm, estimated=manual.delta_estimated)}"
            )
        at_least = "at least " if backward.saved_at_least else "~" * backward.saved_estimated
        self._show_step([*parts, f"saved {at_least}{byte_size(backward.saved_bytes)}"])

    def _show_step(self, parts: list[str]) -> None:
        run = self._run
        state = self._progress.state(run, None, run.max_steps if run else None, False)
        if state.progress is not None:
            left = f", {duration(state.time_left_s)} left" if state.time_left_s else ""
            parts.append(f"{int(state.progress * 100)}% of {state.total_steps:,}{left}")
        if state.script_step is not None:
            of = f"/{state.script_total}" if state.script_total else ""
            parts.append(f"(trainer {state.script_step}{of})")
        self._say("  ".join(parts))
        self._evaluation_is_due = True

    def _evaluation(self, evaluation: EvaluationPass) -> None:
        """The passes of one step, as over "train" and "val", are shown or left out together."""
        if evaluation.step != self._evaluated_at:
            self._evaluated_at, self._unshown = evaluation.step, []
            self._evaluations += 1
            self._shows_passes = self._evaluation_is_due or self._evaluations <= FIRST_EVALUATIONS
            self._evaluation_is_due, self._passes = False, 0
        self._passes += 1
        if self._passes <= MAX_PASSES_A_STEP:
            self._unshown.append(evaluation)
        if self._shows_passes:
            self._show_evaluations()

    def _show_evaluations(self) -> None:
        while self._unshown:
            each = self._unshown.pop(0)
            name = f" ({each.name})" * bool(each.name)
            batches = f"{each.batches:,} batch{'es' * (each.batches != 1)}"
            loss = number(each.loss, 4)
            self._say(f"evaluation{name} at step {each.step}  loss {loss}  {batches}")

    def _setup(self, setup: Setup) -> None:
        is_change = setup.model in self._models
        if is_change and self._setup_changes == MAX_SETUP_CHANGES:
            return
        if not is_change and len(self._models) == MAX_MODELS:
            return
        self._models.add(setup.model)
        self._setup_changes += is_change
        self._say(
            f"from step {setup.step}, " * (setup.step > self._first_step)
            + wording.setup_heading(setup)
        )
        # Models that are trained together share a batch, and a change leaves it as it was.
        before, self._batch_lines = self._batch_lines, wording.batch_lines(setup)
        batch = [] if is_change or before == self._batch_lines else self._batch_lines
        for label, text in (*wording.weight_lines(setup), *batch):
            self._say(f"  {label:<9}  {text}")

    def _spike(self, spike: Spike) -> None:
        self._spikes += 1
        if self._spikes <= MAX_SPIKES:
            rank = f", rank {spike.rank}" * (spike.rank > 0)
            facts = wording.spike_size(spike), wording.spike_rows(spike), wording.spike_layer(spike)
            self._say(f"spike at step {spike.step}{rank}: {'; '.join(filter(None, facts))}")
        elif self._spikes == MAX_SPIKES + 1:
            self._say("further spikes are not logged: --report FILE lists them")
