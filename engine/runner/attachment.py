"""A viewer's end of the socket to a live run."""

import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..records.base import Record
from ..records.codec import build_record
from ..records.commands import Command
from ..records.viewers import Attached, Notice, Seat
from ..records.wire import FrameReader, UnreadableFrame, frame
from .controls import Attach, Controls, StillHere
from .transport import RECEIVE_BYTES, is_own
from .viewer_socket import MAX_VIEWERS

ANSWER_S = 10.0
HEARTBEAT_S = 2.0
_OWN_TYPES: dict[str, type[Record]] = {kind.TAG: kind for kind in (Attached, Notice, Seat)}


class Unreachable(Exception):
    """Its text is a clause about the run."""


def _build_record(tag: str, fields: dict[str, Any]) -> Record:
    return _OWN_TYPES[tag](**fields) if tag in _OWN_TYPES else build_record(tag, fields)


class Attachment:
    def __init__(self, path: str, name: str, takes_over: bool = False) -> None:
        """Raises `Unreachable`."""
        self.controls = Controls(self._send)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(ANSWER_S)
        self._unsent = bytearray()
        self._sent_at = 0.0
        self._records = self._receive()
        try:
            self.start = self._attach(path, Attach(name=name, takes_over=takes_over))
        except Unreachable:
            self._socket.close()
            raise
        self._socket.settimeout(None)

    def _attach(self, path: str, command: Attach) -> Attached:
        try:
            self._socket.connect(path)
            if not is_own(self._socket):
                raise Unreachable("it is another user's")
            self._send(command)
            first = next(self._records, None)
        except (TimeoutError, BlockingIOError):
            raise Unreachable(
                "it does not answer: it may be suspended, or its log stalled"
            ) from None
        except OSError as error:
            raise Unreachable(f"{path}: {error.strerror or error}") from None
        if not isinstance(first, Attached):
            raise Unreachable(f"it has just ended, or has {MAX_VIEWERS} viewers already")
        return first

    def records(self) -> Iterator[Record]:
        """All since `start`, until the run ends or drops us. Another thread may read them."""
        with suppress(OSError):
            yield from self._records

    def say_still_here(self) -> None:
        """For the viewer's own loop to call, so that it falls silent if that is stuck."""
        if time.monotonic() - self._sent_at > HEARTBEAT_S and not self._unsent:
            self._send(StillHere())
        self._flush()

    def close(self) -> None:
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # which ends `records`

    def _send(self, command: Command) -> None:
        self._sent_at = time.monotonic()
        self._unsent += frame(command)
        self._flush()

    def _flush(self) -> None:
        with suppress(OSError):  # it has no room yet, or has gone, which `records` will show
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent, socket.MSG_DONTWAIT)]

    def _receive(self) -> Iterator[Record]:
        reader = FrameReader(_build_record)
        with suppress(ConnectionError):
            while chunk := self._socket.recv(RECEIVE_BYTES):
                while True:
                    try:
                        yield from reader.feed(chunk)
                        break
                    except UnreadableFrame:  # a record that only the run's release knows
                        chunk = b""
