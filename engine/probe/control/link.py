"""The probe's end of the socket. It starts no thread, and never raises if the runner is gone."""

import contextlib
import os
import select
import socket
from collections import deque

from ...records.base import Record
from ...records.commands import Command
from ...records.tail import CAPACITY_BYTES, TailWriter, tail_path
from ...records.wire import COMMAND_DECODER, FrameReader, frame

_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # a script may have restored SIGPIPE's default
_CHUNK_BYTES = 1 << 16


class Link:
    def __init__(self, path: str) -> None:
        self.closed = False
        self._path = path
        self._socket: socket.socket | None = None
        self._poller = select.poll()
        self._outbox = bytearray()
        self._sent_bytes = self._mirrored_bytes = 0
        self._tail: TailWriter | None = None
        self._frames = FrameReader(COMMAND_DECODER)
        self._inbox: deque[Command] = deque()

    def open(self) -> None:
        try:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.settimeout(None)  # whatever default the script has set
            self._socket.connect(self._path)
            self._poller.register(self._socket, select.POLLIN)
        except OSError:
            self.close()
            return
        with contextlib.suppress(OSError):
            self._tail = TailWriter(tail_path(self._path, os.getpid()))

    def close(self) -> None:
        self.closed = True
        self._outbox.clear()
        self._tail = None
        if self._socket:
            self._socket.close()
            self._socket = None

    def send(self, record: Record) -> None:
        if not self.closed:
            self._outbox += frame(record)

    def hold(self) -> bool:
        """Leave what is waiting for a later `flush`, where the runner can find it meanwhile."""
        if self._tail is None or len(self._outbox) > CAPACITY_BYTES:
            return False
        self._tail.mirror(self._sent_bytes, self._outbox, self._mirrored_bytes)
        self._mirrored_bytes = len(self._outbox)
        return True

    def flush(self) -> None:
        self._mirrored_bytes = 0
        try:
            while self._outbox and self._socket:
                count = self._socket.send(self._outbox, _NO_SIGPIPE)
                del self._outbox[:count]
                self._sent_bytes += count
        except ConnectionError:
            self.close()

    def receive(self, wait: bool) -> Command | None:
        """None if no command has come, or, when waiting, if the runner is gone."""
        self.flush()
        while not self._inbox and self._socket and (wait or self._poller.poll(0)):
            try:
                chunk = self._socket.recv(_CHUNK_BYTES)
            except ConnectionError:
                chunk = b""
            if not chunk:
                self.close()
            self._inbox.extend(self._frames.feed(chunk))
        return self._inbox.popleft() if self._inbox else None
