"""The socket by which the viewers of `tui attach` reach a run. None of them can hold it up."""

import os
import selectors
import socket
import time
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from ..conditions import parse_condition
from ..records.base import Record
from ..records.commands import Command, Go
from ..records.wire import FrameReader, UnreadableFrame, command_type
from .controls import Attach, StillHere
from .serving import FLUSH_S
from .transport import Connection, is_own, listen
from .viewers import Viewer, Viewers

MAX_VIEWERS = 16
# A viewer that is further behind, or silent for longer, is dropped. It attaches again by itself.
MAX_UNSENT_BYTES = 32 * 2**20
SILENCE_S = 30.0
FAREWELL_S = 2.0  # for all viewers together to take the run's end


def _build_command(tag: str, fields: dict[str, Any]) -> Command:
    """What is malformed must reach neither the run's thread nor the script."""
    command = msgspec.convert(fields, command_type(tag))
    if isinstance(command, Go) and command.condition is not None:
        parse_condition(command.condition)
    return command


class _ViewerConnection(Connection):
    def __init__(self, accepted: socket.socket) -> None:
        super().__init__(accepted)
        self.viewer: Viewer | None = None  # until its `Attach`
        self.heard_at = time.monotonic()
        self.reader = FrameReader(_build_command)
        self.has_overflowed = False

    def keep(self, record: Record) -> None:
        self.has_overflowed |= len(self.unsent) > MAX_UNSENT_BYTES
        if not self.has_overflowed:
            self.add(record)


class ViewerSocket:
    """Used on the run's thread alone."""

    def __init__(self, folder: str, selector: selectors.BaseSelector, viewers: Viewers) -> None:
        """Only this user may enter `folder`."""
        self.path = os.path.join(folder, "view")
        self._socket = listen(self.path)
        self._socket.setblocking(False)
        self._selector = selector
        self._viewers = viewers
        self._open: list[_ViewerConnection] = []
        selector.register(self._socket, selectors.EVENT_READ, self._accept)

    def flush(self) -> bool:
        """Whether all has been sent."""
        for connection in list(self._open):
            connection.flush()
            if connection.has_overflowed:
                self._drop(connection)
        return not any(connection.unsent for connection in self._open)

    def tick(self) -> None:
        for connection in list(self._open):
            self._read(connection)  # the silence may have been ours, as after Ctrl-Z
        for connection in list(self._open):
            if time.monotonic() - connection.heard_at > SILENCE_S:
                self._drop(connection)

    def close(self) -> None:
        self._socket.close()
        deadline = time.monotonic() + FAREWELL_S
        for connection in self._open:
            with connection.socket, suppress(OSError):
                connection.socket.settimeout(max(deadline - time.monotonic(), FLUSH_S))
                connection.socket.sendall(connection.unsent)

    def _accept(self) -> None:
        with suppress(OSError):  # such as too many open files
            accepted, _ = self._socket.accept()
            if len(self._open) >= MAX_VIEWERS or not is_own(accepted):
                accepted.close()
                return
            connection = _ViewerConnection(accepted)
            self._open.append(connection)
            self._selector.register(accepted, selectors.EVENT_READ, partial(self._read, connection))

    def _read(self, connection: _ViewerConnection) -> None:
        try:
            for command in connection.reader.feed(connection.read()):
                connection.heard_at = time.monotonic()
                self._take(connection, command)
        except UnreadableFrame:
            connection.closed = True
        if connection.closed:
            self._drop(connection)

    def _take(self, connection: _ViewerConnection, command: Command) -> None:
        if connection.viewer is None and isinstance(command, Attach):
            connection.viewer = Viewer(command.name, connection.keep)
            self._viewers.join(connection.viewer, command.takes_over)
        elif connection.viewer and not isinstance(command, StillHere):
            self._viewers.take(connection.viewer, command)

    def _drop(self, connection: _ViewerConnection) -> None:
        self._open.remove(connection)
        self._selector.unregister(connection.socket)
        connection.socket.close()
        if connection.viewer:
            self._viewers.leave(connection.viewer)
