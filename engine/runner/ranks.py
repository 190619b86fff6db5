"""Numbers a run's stages and processes, counts their work, and tells which of them died first."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ..records.base import Record
from ..records.loop import Backward, Step
from ..records.run import Hello, Leaving, Stopping
from .numbering import Numbering, Offsets
from .processes import signal_name, unreaped_return_code

MAX_DEPARTURES = 1_000


@dataclass
class Stage:
    """One run of one script, with all of its ranks."""

    number: int
    hello: Hello  # of the first of its processes
    offsets: Offsets
    ranks: set[int] = field(default_factory=set)
    first: "Rank | None" = None  # the lowest: its counts are the stage's

    def takes(self, hello: Hello) -> bool:
        own = self.hello
        if (hello.job, hello.distributed) != (own.job, own.distributed):
            return False
        if not hello.distributed:  # the children of one `multiprocessing` parent
            return bool(hello.job)
        is_new = hello.rank + self.offsets.ranks not in self.ranks
        return is_new and hello.world_size == own.world_size


@dataclass
class Rank:
    number: int
    pid: int
    distributed: bool
    stage: Stage
    numbering: Numbering
    step: int = 0
    backward_calls: int = 0
    optimizer_steps: int = 0
    stopping: bool = False  # its probe has raised SystemExit
    leaving: Leaving | None = None
    return_code: int | None = None  # known only while its launcher has not waited for it

    @property
    def failed(self) -> bool:
        return bool(self.return_code or (self.leaving and self.leaving.error))

    def fate(self) -> str:
        if self.return_code and self.return_code < 0:
            how = f"was killed by {signal_name(-self.return_code)}"
        elif self.leaving and self.leaving.error:
            how = f"raised {self.leaving.error}"
        elif self.return_code:
            how = f"exited with status {self.return_code}"
        else:
            how = "was the first to exit" if self.leaving else "died"
        return f"at step {self.step}, rank {self.number} (pid {self.pid}) {how}"


class Ranks:
    """A script that begins while no other is training counts on from where they ended, and has
    rank 0 again. Scripts that train side by side share their step numbers, and not their ranks."""

    def __init__(self) -> None:
        self.connected: dict[int, Rank] = {}
        self.distributed = False
        self.first_to_raise: Rank | None = None
        self._reached = Offsets()  # by all scripts so far
        self._start = Offsets()  # of the scripts that are training now
        self._stages: dict[int, Stage] = {}
        self._stage_count = 0
        self._ended_counts = 0, 0
        self._next_rank = 0
        self._any_stopped = False
        self._leaving_pid = 0  # of the latest process to say so
        self._departed: list[Rank] = []
        given = os.environ.get("RANK", "")  # by a torchrun that started us
        self._lowest = int(given) if given.isdecimal() else 0

    def join(self, hello: Hello) -> tuple[Rank, list[int]]:
        """Also gives the stages that are now known to have ended."""
        stage = next((stage for stage in self._stages.values() if self._fits(stage, hello)), None)
        ended = [] if stage else self.end_idle_stages()
        stage = stage or self._begin_stage(hello)
        if hello.distributed:
            number = stage.offsets.ranks + hello.rank
        else:
            number = max(self._next_rank, self._lowest)
            self._next_rank = number + 1
        numbering, step = Numbering(stage.offsets), stage.offsets.steps
        rank = Rank(number, hello.pid, hello.distributed, stage, numbering, step)
        self.connected[number] = rank
        self.distributed |= hello.distributed
        if hello.distributed:
            stage.ranks.add(number)
        if stage.first is None or number < stage.first.number:
            stage.first = rank
        return rank, ended

    def _fits(self, stage: Stage, hello: Hello) -> bool:
        """A rank may come after its partners have left, if no collective ties them."""
        is_late = hello.distributed and hello.argv == stage.hello.argv
        return stage.takes(hello) and (is_late or self._is_training(stage))

    def _is_training(self, stage: Stage) -> bool:
        return any(rank.stage is stage for rank in self.connected.values())

    def end_idle_stages(self) -> list[int]:
        idle = [stage for stage in self._stages.values() if not self._is_training(stage)]
        self._ended_counts = self._counts_with(idle)
        for stage in idle:
            del self._stages[stage.number]
        return [stage.number for stage in idle]

    def _begin_stage(self, hello: Hello) -> Stage:
        offsets = self._start = self.next_offsets()
        if not self.connected:
            self._next_rank = 0
            self._departed.clear()
        if hello.distributed:
            offsets = replace(offsets, ranks=self._next_rank)
            self._next_rank += hello.world_size
        stage = self._stages[self._stage_count] = Stage(self._stage_count, hello, offsets)
        self._stage_count += 1
        return stage

    def next_offsets(self) -> Offsets:
        """For a script that begins now."""
        if self.connected:
            return self._start
        return replace(self._reached, backward_calls=self.counts()[0])

    def counts(self) -> tuple[int, int]:
        """The run's backwards and optimizer steps."""
        return self._counts_with(self._stages.values())

    def _counts_with(self, stages: Iterable[Stage]) -> tuple[int, int]:
        firsts = [stage.first for stage in stages if stage.first]
        backward_calls, steps = self._ended_counts
        return (
            backward_calls + sum(rank.backward_calls for rank in firsts),
            steps + sum(rank.optimizer_steps for rank in firsts),
        )

    def count(self, number: int, record: Record) -> Rank:
        rank = self.connected[number]
        self._reached.move_past(record)
        if isinstance(record, Backward):
            rank.step = record.step
            rank.backward_calls += 1
        elif isinstance(record, Step):
            rank.step = record.step
            rank.optimizer_steps += 1
        elif isinstance(record, Leaving):
            rank.leaving = record
            self._leaving_pid = rank.pid
            self.first_to_raise = self.first_to_raise or (rank if record.error else None)
        elif isinstance(record, Stopping):
            rank.stopping = self._any_stopped = True
        return rank

    def leave(self, number: int) -> None:
        rank = self.connected.pop(number)
        if rank.distributed and len(self._departed) < MAX_DEPARTURES:
            rank.return_code = unreaped_return_code(rank.pid)
            self._departed.append(rank)

    def forget_departures(self) -> None:
        """Ranks that left in good order do not explain why their launcher failed later on."""
        if all(rank.leaving and not rank.failed for rank in self._departed):
            self._departed.clear()

    def pids(self) -> list[int]:
        """Any thread may ask."""
        return [rank.pid for rank in list(self.connected.values())]

    def are_winding_down(self, script_pid: int) -> bool:
        """Whether a signal would break into a shutdown that is under way. Any thread may ask."""
        if script_pid == self._leaving_pid:
            return True
        ranks = list(self.connected.values())
        return any(rank.stopping for rank in ranks) if ranks else self._any_stopped

    def abandoned(self) -> bool:
        """Whether ranks are still there after one of their partners has certainly failed."""
        if not any(rank.distributed for rank in self.connected.values()):
            return False
        for rank in self._departed:
            rank.return_code = rank.return_code or unreaped_return_code(rank.pid)
        return any(rank.failed for rank in self._departed)

    def first_failure(self) -> str:
        """For a run that failed. The others follow the first, as their collectives break."""
        if not self._departed:
            return ""
        first = self._departed[0]
        last_step = max(rank.step for rank in (*self._departed, *self.connected.values()))
        failed = next((rank for rank in self._departed if rank.failed or not rank.leaving), first)
        if failed is first or first.step < last_step:
            return first.fate()
        return f"{failed.fate()}, after rank {first.number} had exited"
