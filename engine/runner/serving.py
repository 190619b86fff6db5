"""The loop of a run's thread, which waits for sockets, the script's output and others' calls."""

import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from .streams import Channel

# Letting records gather for a moment saves the script a wake-up of this thread for each one.
GATHER_S = 0.004


class Loop:
    """The data of a file in `selector` is a `Channel`, or a function to call when it is ready."""

    def __init__(self, read_output: Callable[[list[Channel]], None]) -> None:
        self.selector = selectors.DefaultSelector()
        self._read_output = read_output
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._wake_read, self._wake_write = socket.socketpair()
        self._wake_write.setblocking(False)
        self.selector.register(self._wake_read, selectors.EVENT_READ, self._run_calls)

    def post(self, call: Callable[[], None]) -> None:
        """Any thread may ask, and so may a signal handler."""
        self._calls.put(call)
        with suppress(OSError):  # the run is over
            self._wake_write.send(b"!")

    def round(self, timeout_s: float, may_gather: bool = True) -> bool:
        """Whether anything was ready."""
        ready = [key.data for key, _ in self.selector.select(timeout_s)]
        channels = [source for source in ready if isinstance(source, Channel)]
        started = time.monotonic()
        for source in ready:  # records first, since they say which step the output belongs to
            if not isinstance(source, Channel):
                source()
        if channels:
            self._read_output(channels)
        elif ready and may_gather and (spare_s := GATHER_S - (time.monotonic() - started)) > 0:
            time.sleep(spare_s)
        return bool(ready)

    def close(self) -> None:
        for resource in (self.selector, self._wake_read, self._wake_write):
            resource.close()

    def _run_calls(self) -> None:
        self._wake_read.recv(4096)
        while not self._calls.empty():
            self._calls.get()()
