"""Numbers a run's processes, counts their work, and tells which of them died first."""

import itertools
import os
from dataclasses import dataclass

from ..records.base import Record
from ..records.loop import Backward, Step
from ..records.run import Hello, Leaving, Stopping
from .processes import signal_name, unreaped_return_code

MAX_DEPARTURES = 1_000


@dataclass
class Rank:
    number: int
    pid: int
    distributed: bool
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
    def __init__(self) -> None:
        self.connected: dict[int, Rank] = {}
        self.first: Rank | None = None  # the lowest: its counts are the run's
        self.distributed = False
        self._any_stopped = False
        self._used: set[int] = set()
        self._departed: list[Rank] = []
        given = os.environ.get("RANK", "")  # by a torchrun that started us
        self._lowest = int(given) if given.isdecimal() else 0

    def join(self, hello: Hello) -> Rank:
        if hello.distributed and hello.rank not in self.connected:
            number = hello.rank
        else:
            start = hello.world_size if hello.distributed else self._lowest
            number = next(n for n in itertools.count(start) if n not in self._used)
        rank = self.connected[number] = Rank(number, hello.pid, hello.distributed)
        if number in self._used:  # torchrun has restarted its workers
            self._departed.clear()
        self._used.add(number)
        self.distributed |= hello.distributed
        if self.first and number == self.first.number:
            rank.backward_calls = self.first.backward_calls
            rank.optimizer_steps = self.first.optimizer_steps
        if self.first is None or number <= self.first.number:
            self.first = rank
        return rank

    def count(self, number: int, record: Record) -> Rank:
        rank = self.connected[number]
        if isinstance(record, Backward):
            rank.step = record.step
            rank.backward_calls += 1
        elif isinstance(record, Step):
            rank.step = record.step
            rank.optimizer_steps += 1
        elif isinstance(record, Leaving):
            rank.leaving = record
        elif isinstance(record, Stopping):
            rank.stopping = self._any_stopped = True
        return rank

    def leave(self, number: int) -> None:
        rank = self.connected.pop(number)
        if rank.distributed and len(self._departed) < MAX_DEPARTURES:
            rank.return_code = unreaped_return_code(rank.pid)
            self._departed.append(rank)

    def pids(self) -> list[int]:
        """Any thread may ask."""
        return [rank.pid for rank in list(self.connected.values())]

    def are_winding_down(self, script_pid: int) -> bool:
        """Whether a signal would break into a shutdown that is under way. Any thread may ask."""
        if self.first and self.first.pid == script_pid and self.first.leaving:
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
