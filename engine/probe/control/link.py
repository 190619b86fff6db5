"""The probe's end of the socket. It starts no thread, and raises no I/O error of its own."""

import _socket  # a script may replace `socket.socket`, to forbid the network or for gevent
import contextlib
import os
from collections import deque
from select import POLLIN, poll

from ...records.base import Record
from ...records.commands import Command
from ...records.tail import CAPACITY_BYTES, TailWriter, tail_path
from ...records.wire import FrameReader, FrameWriter, build_command
from ..compat.lifetimes import never_free
from ..script.frames import is_from_signal_handler

_NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)  # a script may have restored SIGPIPE's default
_CHUNK_BYTES = 1 << 16
_Socket = _socket.socket


class RunnerLink:
    def __init__(self, path: str) -> None:
        self.closed = False
        self.problem = ""  # why it closed, unless that is only because the runner has gone
        self._path = path
        self._socket: _socket.socket | None = None
        self._inode = 0
        self._poller = poll()
        self._outbox = bytearray()
        self._sent_bytes = self._mirrored_bytes = 0
        self._tail: TailWriter | None = None
        self._frame = FrameWriter().frame
        self._frames = FrameReader(build_command)
        self._inbox: deque[Command] = deque()

    def another(self) -> "RunnerLink":
        """A new link to the same runner, not yet open."""
        return RunnerLink(self._path)

    def open(self) -> None:
        try:
            self._socket = _Socket(_socket.AF_UNIX)
            self._inode = os.fstat(self._socket.fileno()).st_ino
            self._socket.settimeout(None)  # whatever default the script has set
            self._socket.connect(self._path)
            self._poller.register(self._socket, POLLIN)
        except OSError as error:
            self._lose(error)

    def open_tail(self) -> None:
        """From now on it can `hold` records."""
        with contextlib.suppress(OSError, ValueError):
            self._tail = TailWriter(tail_path(self._path, os.getpid()))

    def close(self) -> None:
        self.closed = True
        self._outbox.clear()
        if self._socket and self._is_still_ours():
            self._socket.close()
        self._socket = self._tail = None

    def _is_still_ours(self) -> bool:
        """A script that closes every descriptor may have given our number to a file of its own."""
        if self._socket is None:
            return False
        with contextlib.suppress(OSError):
            if os.fstat(self._socket.fileno()).st_ino == self._inode:
                return True
        self._socket.detach()
        never_free(self._tail)  # the number of its descriptor may be the script's by now
        self._socket, self.problem = None, "the script closed our socket"
        self.close()
        return False

    def _lose(self, error: OSError) -> None:
        if is_from_signal_handler(error):  # TimeoutError is an OSError
            raise error
        if not isinstance(error, ConnectionError | FileNotFoundError):
            self.problem = str(error)
        self.close()

    def send(self, record: Record) -> None:
        if not self.closed:
            self._outbox += self._frame(record)

    def hold(self) -> bool:
        """Leaves what is waiting for a later `flush`, where the runner can find it meanwhile."""
        if self._tail is None or len(self._outbox) > CAPACITY_BYTES:
            return False
        self._tail.mirror(self._sent_bytes, self._outbox, self._mirrored_bytes)
        self._mirrored_bytes = len(self._outbox)
        return True

    def flush(self) -> None:
        self._mirrored_bytes = 0
        try:
            while self._is_still_ours() and self._socket and self._outbox:
                count = self._socket.send(self._outbox, _NO_SIGPIPE)
                del self._outbox[:count]
                self._sent_bytes += count
        except OSError as error:
            self._lose(error)

    def receive(self, wait: bool) -> Command | None:
        """None if no command has come, or, when waiting, if the runner is gone."""
        self.flush()
        try:
            while not self._inbox and self._socket and (wait or self._poller.poll(0)):
                if chunk := self._socket.recv(_CHUNK_BYTES):
                    self._inbox.extend(self._frames.feed(chunk))
                else:
                    self.close()
        except OSError as error:
            self._lose(error)
        return self._inbox.popleft() if self._inbox else None
