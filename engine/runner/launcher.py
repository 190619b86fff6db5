"""Sees to the process that we started, where that is not itself the script that trains."""

import signal
import time
from collections.abc import Callable, Iterable

from ..records.base import Record
from ..records.run import UNWATCHED, Unchecked
from .plan import RunPlan
from .processes import Job, has_handler, lineage
from .ranks import Ranks
from .relay import ENDING
from .shells import HeldShells
from .unseen import Boots, Lookout

# A look goes through every process of the machine, so they are rarer once a script trains.
LOOK_S = 0.4
LOOK_WHILE_TRAINING_S = 3.0
MAX_REASONS = 3


class Launcher:
    """Used on the run's thread, except for `receivers`."""

    def __init__(
        self, plan: RunPlan, job: Job, ranks: Ranks, folder: str, tell: Callable[[Record], None]
    ) -> None:
        self._plan, self._job, self._ranks, self._tell = plan, job, ranks, tell
        self._boots = Boots(folder)
        self._lookout = Lookout(job, self._boots, plan.launcher or ())
        self._shells = HeldShells(job.script_pid)
        self._reasons: list[str] = []
        self._looked_at = time.monotonic()

    def tick(self) -> None:
        self._unwatched(self._boots.read())
        self._shells.tick()
        trainers = self._ranks.pids()
        gap_s = LOOK_WHILE_TRAINING_S if trainers else LOOK_S
        if self._plan.launcher and time.monotonic() - self._looked_at > gap_s:
            self._unwatched(self._lookout.look(trainers))
            self._looked_at = time.monotonic()

    def go_no_further(self) -> None:
        """Training is being stopped, and what a shell script would do after it must not be done."""
        if self._plan.launcher:
            self._shells.hold(self._ranks.pids())

    def receivers(self, number: int, was_for_group: bool) -> list[int] | None:
        """Who gets a signal that has not reached the command. None stands for its process group.

        A launcher that would only die of it is passed over, in favour of the scripts below it.
        """
        command, trainers = self._job.script_pid, self._ranks.pids()
        if self._plan.nproc and number not in ENDING:  # torchrun would die of any other
            return trainers
        # A shell catches SIGINT only to wait and see what its child does with its own.
        if was_for_group or (self._plan.launcher and number == signal.SIGINT):
            return None
        if not self._plan.launcher:
            return [command]
        lines = filter(None, (lineage(pid, command) for pid in trainers))
        handlers = {
            next((above.pid for above in line if has_handler(above.pid, number)), line[-1].pid)
            for line in lines
        }
        if number in ENDING:
            self._shells.hold(handlers)
        return sorted(handlers) or [command]

    def release(self) -> None:
        self._shells.release()

    def finish(self, return_code: int, was_stopped: bool) -> int:
        """The command has exited with `return_code`. Gives the code that stands for the run."""
        self._unwatched(self._boots.read())
        self._boots.close()
        if self._shells.return_code is not None:
            return self._shells.return_code
        if self._plan.launcher:
            self._ranks.forget_departures()
            if not (return_code or was_stopped or self._reasons):
                self._account_for_the_end()
        return return_code

    def _account_for_the_end(self) -> None:
        """It has exited with 0, which says less of a launcher than of a script."""
        if crashed := self._ranks.first_to_raise:
            script = " ".join(crashed.stage.hello.argv[:1])
            text = f"the rest of {script}: {crashed.fate()}, and the command went on"
            self._tell(Unchecked(key="crash", text=text))
        has_trained = any(self._ranks.counts())
        self._unwatched([self._lookout.left_behind(self._ranks.pids(), has_trained)])
        if not (has_trained or self._reasons):
            self._unwatched([self._lookout.why_nothing_trained()])
        if not (has_trained or self._reasons):
            seen = next(iter(self._boots.with_torch.values()), "")
            text = f"nothing trained in {seen}" if seen else "no Python of the run imported torch"
            self._tell(Unchecked(key="no training", text=f"training: {text}"))

    def _unwatched(self, reasons: Iterable[str]) -> None:
        for reason in reasons:
            if reason and reason not in self._reasons and len(self._reasons) < MAX_REASONS:
                self._reasons.append(reason)
                self._tell(Unchecked(key=UNWATCHED, text="; ".join(self._reasons)))
