"""The script's stdin, stdout and stderr."""

import codecs
import fcntl
import os
import shutil
import struct
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from .console import Console, Outlet

READ_BYTES = 65536
PANE_MARGIN_COLUMNS = 4  # the dashboard's borders and scroll bar
Stream = Literal["stdout", "stderr"]


class Channel:
    """A pipe or pseudo-terminal that the script writes to and we read."""

    def __init__(self, stream: Stream, outlet: Outlet | None, terminal: bool) -> None:
        self.stream = stream
        self.outlet = outlet  # where its bytes are passed on
        self.rewrite: Callable[[bytes], bytes] = bytes  # on their way there; b"" marks the end
        self.terminal = terminal
        self.closed = False
        self.fd, self.script_fd = os.openpty() if terminal else os.pipe()
        os.set_blocking(self.fd, False)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self) -> str:
        try:
            data = os.read(self.fd, READ_BYTES)
        except BlockingIOError:
            return ""
        except OSError:  # how a pseudo-terminal says that its last writer has gone
            data = b""
        self.closed = not data
        if self.outlet and (passed_on := self.rewrite(data)):
            self.outlet.write(passed_on)
        return self._decoder.decode(data, final=self.closed)


class Streams:
    def __init__(self, stdout: Channel, stderr: Channel, own_stdin: bool = False) -> None:
        self.channels = [stdout] if stdout is stderr else [stdout, stderr]
        self.stdin_fd = stdout.script_fd if own_stdin else None  # None: ours
        self.stdout_fd, self.stderr_fd = stdout.script_fd, stderr.script_fd

    @classmethod
    def passed_through(cls, console: Console) -> "Streams":
        """The script sees a terminal exactly where it would under python."""
        stdout = _mirror("stdout", console.out)
        streams = cls(stdout, stdout if console.merged else _mirror("stderr", console.err))
        streams.resize()
        return streams

    @classmethod
    def captured(cls, console: Console) -> "Streams":
        """Nothing of the script's reaches our stdout, but its errors still show on stderr."""
        stderr = Channel("stderr", None if console.merged else console.err, terminal=False)
        return cls(Channel("stdout", None, terminal=False), stderr)

    @classmethod
    def own_terminal(cls) -> "Streams":
        """For the dashboard, which shows the output and types the input."""
        channel = Channel("stdout", None, terminal=True)
        columns, lines = shutil.get_terminal_size()
        set_size(channel.fd, max(columns - PANE_MARGIN_COLUMNS, 1), lines)
        return cls(channel, channel, own_stdin=True)

    def resize(self) -> None:
        for channel in self.channels:
            if channel.terminal and channel.outlet:
                with suppress(OSError):
                    set_size(channel.fd, *os.get_terminal_size(channel.outlet.fd))

    def type(self, data: bytes) -> None:
        if self.stdin_fd is not None:
            with suppress(OSError):  # the script reads nothing, and its buffer is full
                os.write(self.channels[0].fd, data)

    def close_script_ends(self) -> None:
        for channel in self.channels:
            os.close(channel.script_fd)

    @property
    def all_closed(self) -> bool:
        return all(channel.closed for channel in self.channels)

    def close(self) -> None:
        for channel in self.channels:
            os.close(channel.fd)


def set_size(terminal_fd: int, columns: int, lines: int) -> None:
    fcntl.ioctl(terminal_fd, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))


def _mirror(stream: Stream, outlet: Outlet) -> Channel:
    channel = Channel(stream, outlet, outlet.is_terminal)
    if channel.terminal:  # the real terminal turns "\n" into "\r\n"; ours must not do it too
        modes = termios.tcgetattr(channel.script_fd)
        modes[1] &= ~termios.OPOST
        termios.tcsetattr(channel.script_fd, termios.TCSANOW, modes)
    return channel
