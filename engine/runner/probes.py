"""Serves the probes of a run: one for each process that has begun to train."""

import selectors
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ..records.base import Record
from ..records.batches import BatchContents
from ..records.commands import Command, Evaluate, Go, Inspect, Question, Stop
from ..records.inspection import Evaluation, Inspection
from ..records.run import Hello, Unchecked
from ..records.tail import tail_path
from ..records.wire import UnreadableFrame
from .pipeline import Pipeline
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
        self._unreadable = False
        selector.register(self.listener.socket, selectors.EVENT_READ, self._accept)

    def stop(self, command: Stop) -> None:
        self._stop = command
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

    def close(self) -> None:
        for connection in self._open:
            connection.socket.close()
        self._by_rank.clear()
        self.listener.close()

    def _send(self, rank: int, command: Command) -> None:
        if connection := self._by_rank.get(rank):
            connection.send(command)

    def _accept(self) -> None:
        connection = self.listener.accept()
        self._open.add(connection)
        self._selector.register(
            connection.socket, selectors.EVENT_READ, partial(self._read, connection)
        )

    def _read(self, connection: ProbeConnection) -> None:
        pauses = self.pauses
        for record in self._records(connection):
            if connection.rank is not None:
                rank = self.ranks.count(connection.rank, record)
                pauses.step = max(pauses.step, rank.step)
                pauses.backward_calls = max(pauses.backward_calls, rank.backward_calls)
                self._pipeline.feed(record)
            elif isinstance(record, Hello):
                self._welcome(connection, record)
            else:  # from a process that has not trained, or whose probe could not start
                self._pipeline.judge(record)
        if connection.closed:
            self._selector.unregister(connection.socket)
            self._open.remove(connection)
            connection.close()
            if connection.rank is not None:
                del self._by_rank[connection.rank]
                self.ranks.leave(connection.rank)
                pauses.left(connection.rank)
                self._on_change()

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
        connection.rank = self.ranks.join(hello).number
        self._by_rank[connection.rank] = connection
        connection.tail_path = tail_path(self.listener.path, hello.pid)
        self._on_change()
        self.pauses.joined(connection.rank, hello.distributed)
        if self._stop:
            connection.send(self._stop)
        self._pipeline.feed(replace(hello, rank=connection.rank))
