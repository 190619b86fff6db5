"""The runner's ends of the Unix sockets that probes and viewers connect to."""

import os
import shutil
import socket
import struct
import tempfile
from collections.abc import Iterator
from contextlib import suppress

from ..records.base import Record
from ..records.codec import build_record
from ..records.plain import Plain
from ..records.tail import read_ahead
from ..records.wire import FrameReader, FrameWriter

RECEIVE_BYTES = 2**18
MAX_FOLDER_BYTES = 70  # a socket's whole path must fit in about 104
_MACOS_PEERCRED = (0, 1, 76)  # SOL_LOCAL, LOCAL_PEERCRED, and the size of a `struct xucred`


class Connection:
    """It never waits for the other end: what that has no room for is kept until a later `flush`."""

    def __init__(self, accepted: socket.socket) -> None:
        accepted.setblocking(False)
        self.socket = accepted
        self.closed = False
        self.unsent = bytearray()
        self._writer = FrameWriter()

    def read(self) -> bytes:
        try:
            chunk = self.socket.recv(RECEIVE_BYTES)
        except BlockingIOError:
            return b""
        except OSError:
            chunk = b""
        self.closed = not chunk
        return chunk

    def add(self, message: Plain) -> None:
        self.unsent += self._writer.frame(message)

    def send(self, message: Plain) -> None:
        self.add(message)
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # it has gone, which `read` will report
            self.unsent.clear()


class ProbeConnection(Connection):
    """The connection to one process."""

    def __init__(self, accepted: socket.socket) -> None:
        super().__init__(accepted)
        self.rank: int | None = None  # until its `Hello`
        self._reader = FrameReader(build_record)
        self.tail_path: str | None = None  # known from its `Hello`
        self._socket_bytes = self._taken_bytes = 0  # of the stream; the tail can put us ahead

    def receive(self) -> Iterator[Record]:
        """Raises `UnreadableFrame` at a frame that is no record. `buffered` goes on."""
        if not (chunk := self.read()):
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


class Listener:
    """Listens in a folder that only this user can enter."""

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        if len(os.fsencode(parent)) > MAX_FOLDER_BYTES or not parent.isprintable():
            parent = "/tmp"
        self.folder = tempfile.mkdtemp(prefix="torch-tui-", dir=parent)
        self.path = os.path.join(self.folder, "socket")
        self.socket = listen(self.path)

    def accept(self) -> ProbeConnection:
        return ProbeConnection(self.socket.accept()[0])

    def close(self) -> None:
        self.socket.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def listen(path: str) -> socket.socket:
    listening = socket.socket(socket.AF_UNIX)
    listening.bind(path)
    listening.listen()
    return listening


def is_own(peer: socket.socket) -> bool:
    """Whether the process at the other end is this user's."""
    if hasattr(socket, "SO_PEERCRED"):
        _, uid, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    else:
        _, uid = struct.unpack_from("II", peer.getsockopt(*_MACOS_PEERCRED))
    return bool(uid == os.geteuid())
