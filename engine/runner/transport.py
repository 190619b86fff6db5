"""The runner's end of the Unix socket that probes connect to."""

import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import suppress

from ..records.base import Record
from ..records.codec import build_record
from ..records.commands import Command
from ..records.tail import read_ahead
from ..records.wire import FrameReader, frame

RECEIVE_BYTES = 2**18
MAX_FOLDER_BYTES = 70  # a socket's whole path must fit in about 104


class ProbeConnection:
    """The connection to one process."""

    def __init__(self, accepted: socket.socket) -> None:
        accepted.setblocking(False)
        self.socket = accepted
        self.rank: int | None = None  # until its `Hello`
        self.closed = False
        self._reader = FrameReader(build_record)
        self._unsent = bytearray()
        self.tail_path: str | None = None  # known from its `Hello`
        self._socket_bytes = self._taken_bytes = 0  # of the stream; the tail can put us ahead

    def receive(self) -> Iterator[Record]:
        """Raises `UnreadableFrame` at a frame that is no record. `buffered` goes on."""
        try:
            chunk = self.socket.recv(RECEIVE_BYTES)
        except BlockingIOError:
            return self._read_ahead()
        except OSError:
            chunk = b""
        self.closed = not chunk
        if self.closed:
            return self._read_ahead()
        known = self._taken_bytes - self._socket_bytes
        self._socket_bytes += len(chunk)
        return self._take(chunk[known:])

    def _read_ahead(self) -> Iterator[Record]:
        return self._take(read_ahead(self.tail_path, self._taken_bytes) if self.tail_path else b"")

    def _take(self, chunk: bytes) -> Iterator[Record]:
        self._taken_bytes += len(chunk)
        return self._reader.feed(chunk)

    def buffered(self) -> Iterator[Record]:
        return self._reader.feed(b"")

    def close(self) -> None:
        self.socket.close()
        if self.tail_path:
            with suppress(OSError):
                os.unlink(self.tail_path)

    def send(self, command: Command) -> None:
        self._unsent += frame(command)
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # it has gone, which `receive` will report
            self._unsent.clear()


class Listener:
    """Listens in a folder that only this user can enter."""

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        if len(os.fsencode(parent)) > MAX_FOLDER_BYTES or not parent.isprintable():
            parent = "/tmp"
        self.folder = tempfile.mkdtemp(prefix="torch-tui-", dir=parent)
        self.path = os.path.join(self.folder, "socket")
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.bind(self.path)
        self.socket.listen()

    def accept(self) -> ProbeConnection:
        return ProbeConnection(self.socket.accept()[0])

    def close(self) -> None:
        self.socket.close()
        shutil.rmtree(self.folder, ignore_errors=True)
