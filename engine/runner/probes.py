"""Serves the probes of a run: one for each process that has begun to train."""

import selectors
from collections.abc import Callable, Iterator
from functools import partial

from msgspec import MsgspecError
from msgspec.structs import replace

from ..records.base import Record
from ..records.commands import Command, Evaluate, Go, Inspect, Stop
from ..records.inspection import Evaluation, Inspection
from ..records.run import Hello, Unchecked
from ..records.tail import tail_path
from .pipeline import Pipeline
from .ranks import Ranks
from .stepping import Stepper
from .transport import Link, Listener


class Probes:
    """Used on the run's thread alone."""

    def __init__(
        self,
        selector: selectors.BaseSelector,
        pipeline: Pipeline,
        first_go: Go | None,
        on_join: Callable[[int], None],
    ) -> None:
        self.listener = Listener()
        self.ranks = Ranks()
        self.stepper = Stepper(self._send, first_go)
        self._selector = selector
        self._pipeline = pipeline
        self._on_join = on_join
        self._open: set[Link] = set()
        self._by_rank: dict[int, Link] = {}
        self._stop: Stop | None = None
        self._stopping: set[int] = set()
        self._unreadable = False
        selector.register(self.listener.socket, selectors.EVENT_READ, self._accept)

    def stop(self, command: Stop) -> None:
        self._stop = command
        for link in self._by_rank.values():
            link.send(command)

    def all_stopping(self, rank: int) -> bool:
        """Note that this rank is stopping."""
        self._stopping.add(rank)
        return self._stopping >= self._by_rank.keys()

    def ask(self, rank: int, command: Evaluate | Inspect) -> None:
        """A question always gets an answer, if only that nobody is there."""
        if rank in self._by_rank:
            self._send(rank, command)
            return
        why, request = "The script is not training.", command.request
        if isinstance(command, Evaluate):
            self._pipeline.emit(Evaluation(rank=rank, request=request, text=why, failed=True))
        else:
            answer = Inspection(rank=rank, request=request, param=command.param, error=why)
            self._pipeline.emit(answer)

    def catch_up(self) -> None:
        """Take in the records that probes are holding back for their next batch."""
        for link in list(self._open):
            self._read(link)

    def tick(self) -> None:
        self.catch_up()
        for link in self._open:
            link.flush()
        self._pipeline.tick()
        self.stepper.tick()

    def close(self) -> None:
        for link in self._open:
            link.socket.close()
        self._by_rank.clear()
        self.listener.close()

    def _send(self, rank: int, command: Command) -> None:
        if link := self._by_rank.get(rank):
            link.send(command)

    def _accept(self) -> None:
        link = self.listener.accept()
        self._open.add(link)
        self._selector.register(link.socket, selectors.EVENT_READ, partial(self._read, link))

    def _read(self, link: Link) -> None:
        stepper = self.stepper
        for record in self._records(link):
            if link.rank is not None:
                rank = self.ranks.count(link.rank, record)
                stepper.step = max(stepper.step, rank.step)
                stepper.backward_calls = max(stepper.backward_calls, rank.backward_calls)
                self._pipeline.feed(record)
            elif isinstance(record, Hello):
                self._welcome(link, record)
        if link.closed:
            self._selector.unregister(link.socket)
            self._open.remove(link)
            link.close()
            if link.rank is not None:
                del self._by_rank[link.rank]
                self.ranks.leave(link.rank)
                stepper.left(link.rank)

    def _records(self, link: Link) -> Iterator[Record]:
        records = link.receive()
        while True:
            try:
                yield from records
                return
            except (MsgspecError, UnicodeDecodeError) as error:
                records = link.buffered()
                if not self._unreadable:
                    self._unreadable = True
                    text = f"records that could not be read were skipped ({error})"
                    self._pipeline.emit(Unchecked(key="unreadable record", text=text))

    def _welcome(self, link: Link, hello: Hello) -> None:
        link.rank = self.ranks.join(hello).number
        self._by_rank[link.rank] = link
        link.tail_path = tail_path(self.listener.path, hello.pid)
        self._on_join(hello.pid)
        self.stepper.joined(link.rank, hello.distributed)
        if self._stop:
            link.send(self._stop)
        self._pipeline.feed(replace(hello, rank=link.rank))
