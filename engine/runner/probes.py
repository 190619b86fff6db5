"""Serves the probes of a run: one for each process that has begun to train."""

import os
import select
import selectors
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..records.base import Record
from ..records.batches import BatchContents
from ..records.commands import Command, Evaluate, Go, Inspect, Question, Stop
from ..records.inspection import Evaluation, Inspection
from ..records.loads import SkippedKeys
from ..records.run import Hello, Stopping, Unchecked
from ..records.tail import tail_path
from ..records.wire import UnreadableFrame
from .launcher import Launcher
from .numbering import Numbering
from .pipeline import Pipeline
from .plan import RunPlan
from .processes import Job
from .ranks import Ranks
from .stepping import PauseCoordinator
from .transport import Listener, ProbeConnection


class Probes:
    """Used on the run's thread alone."""

    def __init__(
        self,
        selector: selectors.BaseSelector,
        pipeline: Pipeline,
        first_go: Go | None,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called whenever a process has joined or left."""
        self.listener = Listener()
        self.ranks = Ranks()
        self.pauses = PauseCoordinator(self._send, first_go)
        self._selector = selector
        self._pipeline = pipeline
        self._on_change = on_change
        self._open: set[ProbeConnection] = set()
        self._by_rank: dict[int, ProbeConnection] = {}
        self._stop: Stop | None = None
        self._launcher: Launcher | None = None
        self._unreadable = False
        selector.register(self.listener.socket, selectors.EVENT_READ, self._accept)

    def follow(self, plan: RunPlan, job: Job) -> Launcher:
        """The run's command has been started."""
        self._launcher = Launcher(plan, job, self.ranks, self.listener.folder, self._pipeline.judge)
        return self._launcher

    def stop(self, command: Stop) -> None:
        self._stop = command
        if self._launcher:
            self._launcher.go_no_further()
        for connection in self._by_rank.values():
            connection.send(command)

    def ask(self, rank: int, command: Question) -> None:
        """A question always gets an answer, if only that nobody is there."""
        if rank in self._by_rank:
            self._send(rank, command)
            return
        why, request = "The script is not training.", command.request
        if isinstance(command, Evaluate):
            self._pipeline.emit(Evaluation(rank=rank, request=request, text=why, failed=True))
        elif isinstance(command, Inspect):
            answer = Inspection(rank=rank, request=request, param=command.param, error=why)
            self._pipeline.emit(answer)
        else:
            self._pipeline.emit(BatchContents(rank=rank, request=request, error=why))

    def catch_up(self) -> None:
        """Take in the records that probes are holding back for their next batch."""
        for connection in list(self._open):
            self._read(connection)

    def tick(self) -> None:
        self.catch_up()
        for connection in self._open:
            connection.flush()
        self._pipeline.tick()
        self.pauses.tick()
        if self._launcher:
            self._launcher.tick()

    def close(self) -> None:
        if self._launcher:
            self._launcher.release()
        for connection in self._open:
            connection.socket.close()
        self._by_rank.clear()
        self.listener.close()

    def _send(self, rank: int, command: Command) -> None:
        if connection := self._by_rank.get(rank):
            connection.send(self.ranks.connected[rank].numbering.for_the_script(command))

    def _accept(self) -> None:
        connection = self.listener.accept()
        self._open.add(connection)
        self._selector.register(
            connection.socket, selectors.EVENT_READ, partial(self._read, connection)
        )

    def _read(self, connection: ProbeConnection) -> None:
        if connection not in self._open:  # a hello has made us read it to its end
            return
        for record in self._records(connection):
            if connection.rank is not None:
                self._take(connection.rank, record)
            elif isinstance(record, Hello):
                self._welcome(connection, record)
            else:
                self._take_without_hello(record)
        if connection.closed:
            self._selector.unregister(connection.socket)
            self._open.remove(connection)
            connection.close()
            if connection.rank is not None:
                del self._by_rank[connection.rank]
                self.ranks.leave(connection.rank)
                self.pauses.left(connection.rank)
                self._on_change()
                self._tell_of_earlier_steps()

    def _take(self, number: int, record: Record) -> None:
        record = self.ranks.connected[number].numbering.for_the_run(record)
        rank, pauses = self.ranks.count(number, record), self.pauses
        backward_calls = rank.stage.offsets.backward_calls + rank.backward_calls
        pauses.step = max(pauses.step, rank.step)
        pauses.backward_calls = max(pauses.backward_calls, backward_calls)
        if isinstance(record, Stopping) and self._launcher:
            self._launcher.go_no_further()
        self._pipeline.feed(record)

    def _take_without_hello(self, record: Record) -> None:
        """From a process that has not trained, or whose probe could not start."""
        if isinstance(record, SkippedKeys) and not self.ranks.connected:
            self._pipeline.end_stages(self.ranks.end_idle_stages())  # it is the next script's
        self._pipeline.judge(Numbering(self.ranks.next_offsets()).for_the_run(record))

    def _tell_of_earlier_steps(self) -> None:
        """A script that imports torch from now on reads this, in `startup/bootstrap.py`."""
        draft = Path(self.listener.folder, "draft")
        with suppress(OSError):
            draft.write_text(str(self.ranks.next_offsets().steps))
            os.replace(draft, draft.with_name("earlier-steps"))

    def _records(self, connection: ProbeConnection) -> Iterator[Record]:
        records = connection.receive()
        while True:
            try:
                yield from records
                return
            except UnreadableFrame as error:
                records = connection.buffered()
                if not self._unreadable:
                    self._unreadable = True
                    text = f"records that could not be read were skipped ({error})"
                    self._pipeline.emit(Unchecked(key="unreadable record", text=text))

    def _welcome(self, connection: ProbeConnection, hello: Hello) -> None:
        self._see_off_those_gone()
        rank, ended = self.ranks.join(hello)
        self._pipeline.end_stages(ended)
        connection.rank, stage = rank.number, rank.stage
        hello = self._pipeline.meet(
            replace(hello, rank=rank.number, stage=stage.number, first_step=stage.offsets.steps)
        )
        self._by_rank[connection.rank] = connection
        connection.tail_path = tail_path(self.listener.path, hello.pid)
        self._on_change()
        self.pauses.joined(connection.rank, hello.distributed)
        if self._stop:
            connection.send(self._stop)
        self._pipeline.feed(hello)

    def _see_off_those_gone(self) -> None:
        """Or a script whose last records are still unread would seem to be training."""
        for connection in list(self._by_rank.values()):
            hang_up = select.poll()
            hang_up.register(connection.socket, select.POLLHUP)
            while not connection.closed and hang_up.poll(0):
                self._read(connection)
