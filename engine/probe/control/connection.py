"""This process's conversation with the runner: its greeting, and its records in their order."""

import multiprocessing.util
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...records.base import Record
from ...records.commands import Go, Welcome
from ...records.loads import SkippedKeys
from ...records.run import UNWATCHED, Unchecked
from ...records.schedules import UnusedOptimizer
from ..tensors.readback import Readback
from .hello import own_hello
from .link import RunnerLink

MAX_UNCHECKED = 500
# A process that has not trained, and may never do so, sends these with no hello.
_WITHOUT_HELLO = (SkippedKeys, UnusedOptimizer)


class Connection:
    """Only a process that trains says hello, so launchers and data workers stay silent."""

    def __init__(self, link: RunnerLink, readback: Readback, finish: Callable[[], None]) -> None:
        """`finish` is called at the exit of a process that `multiprocessing` has forked."""
        self.link = link
        self.is_connected = self.is_alarmed = False
        self.rank, self.world_size = 0, 1
        self.first_go: Go | None = None  # from the runner's welcome, until it has been obeyed
        self.on_send: Callable[[Record], None] = lambda _: None
        self.awaited: dict[type[Record], Callable[[Any], None]] = {}  # each gets those of its type
        self._readback, self._finish = readback, finish
        self._unchecked: dict[str, str] = {}

    def connect(self) -> None:
        if self.is_connected:
            return
        self.is_connected = True
        if torch.utils.data.get_worker_info():
            self.link.close()
            return
        hello = own_hello()
        self.link.open()
        self.link.open_tail()
        self.link.send(hello)
        welcome = self.link.receive(wait=True)
        if isinstance(welcome, Welcome):
            self.rank, self.world_size, self.first_go = welcome.rank, hello.world_size, welcome.go
        if multiprocessing.parent_process():  # a forked one exits with no atexit
            multiprocessing.util.Finalize(None, self._finish, exitpriority=0)
        for key, text in self._unchecked.items():
            self.emit(Unchecked(key=key, text=text))

    def emit(self, record: Record) -> None:
        if not self.is_connected:
            if isinstance(record, _WITHOUT_HELLO):
                self._send_apart(replace(record, rank=own_hello().rank))
                return
            self.connect()
        if record.rank != self.rank:
            vars(record)["rank"] = self.rank
        self._readback.then(self._send, record)

    def _send(self, record: Record) -> None:
        if type(record) in self.awaited:
            self.awaited[type(record)](record)
        self.link.send(record)
        self.on_send(record)

    def unchecked(self, key: str, text: str) -> None:
        known = self._unchecked.get(key)
        if known != text and (known or len(self._unchecked) < MAX_UNCHECKED):
            self._unchecked[key] = text
            if self.is_connected:
                self.emit(Unchecked(key=key, text=text))

    def unwatched(self, text: str) -> None:
        """Makes the run's verdict incomplete."""
        self._send_apart(Unchecked(rank=self.rank, key=UNWATCHED, text=text))

    def _send_apart(self, record: Record) -> None:
        """It needs neither a hello nor a link that works."""
        self.link.flush()
        link = self.link.another()
        link.open()
        link.send(record)
        link.flush()
        link.close()

    def alarm(self) -> None:
        self.is_alarmed = True

    def start_again(self) -> None:
        self.link.close()
        self.link, self.is_connected, self.is_alarmed = self.link.another(), False, False
