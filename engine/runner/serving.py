"""The loop of a run's thread, which waits for sockets, the script's output and others' calls."""

import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from .streams import Channel, Streams

TICK_S = 0.25
FLUSH_S = 0.01  # between tries to send what a reader has had no room for
# Letting records gather for a moment saves the script a wake-up of this thread for each one.
GATHER_S = 0.004
# After the script's exit, enough reads to empty its buffers, but not to follow a child for ever.
LAST_ROUNDS = 64
LAST_WAIT_S = 0.1


class Loop:
    """Others register sockets in `selector`, each with a function to call when it is ready."""

    def __init__(self, streams: Streams, read_output: Callable[[list[Channel]], None]) -> None:
        self.selector = selectors.DefaultSelector()
        self._streams = streams
        self._read_output = read_output
        self._is_over = False
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._wake_read, self._wake_write = socket.socketpair()
        self._wake_write.setblocking(False)

    def post(self, call: Callable[[], None]) -> None:
        """Any thread may ask, and so may a signal handler."""
        self._calls.put(call)
        with suppress(OSError):  # the run is over
            self._wake_write.send(b"!")

    def end(self) -> None:
        self._is_over = True
        self.post(lambda: None)

    def run(
        self, tick: Callable[[], None], flush: Callable[[], bool], is_awaited: Callable[[], bool]
    ) -> None:
        """Until `end`. `flush` says whether all is sent, and `is_awaited` that each step waits."""
        self.selector.register(self._wake_read, selectors.EVENT_READ, self._run_calls)
        for channel in self._streams.channels:
            self.selector.register(channel.fd, selectors.EVENT_READ, channel)
        next_tick = 0.0
        while not self._is_over:
            self._round(TICK_S if flush() else FLUSH_S, 0.0 if is_awaited() else GATHER_S)
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + TICK_S
                tick()
        for _ in range(LAST_ROUNDS):
            if not self._round(0 if self._streams.all_closed else LAST_WAIT_S, GATHER_S):
                break

    def close(self) -> None:
        for resource in (self.selector, self._wake_read, self._wake_write):
            resource.close()

    def _round(self, timeout_s: float, gather_s: float) -> bool:
        """Whether anything was ready."""
        ready = [key.data for key, _ in self.selector.select(timeout_s)]
        channels = [source for source in ready if isinstance(source, Channel)]
        started = time.monotonic()
        for source in ready:  # records first, since they say which step the output belongs to
            if not isinstance(source, Channel):
                source()
        if channels:
            self._read_output(channels)
            for channel in channels:
                if channel.closed:
                    self.selector.unregister(channel.fd)
        elif ready and (spare_s := gather_s - (time.monotonic() - started)) > 0:
            time.sleep(spare_s)
        return bool(ready)

    def _run_calls(self) -> None:
        self._wake_read.recv(4096)
        while not self._calls.empty():
            self._calls.get()()
