"""Our own stdout and stderr, written on threads so that a slow reader does not hold up a run."""

import errno
import os
import select
import threading
import time

MAX_BUFFERED_BYTES = 4 * 2**20  # past this a writer waits, as the script would under python
LINE_PATIENCE_S = 0.5  # how long a line of ours waits for the script to end its own


class Outlet:
    """Never raises: what cannot be written is dropped, and `error` says why."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.is_terminal = os.isatty(fd)
        self.reader_gone = False  # as after `| head`
        self.error: OSError | None = None  # a reader or a terminal that has gone is no error
        self._changed = threading.Condition()
        self._buffer = bytearray()
        self._writing = self._abandoned = False
        self._mid_line = False
        self._held_lines = bytearray()
        self._held_until = 0.0
        threading.Thread(target=self._drain, name=f"outlet {fd}", daemon=True).start()

    def write(self, data: bytes) -> None:
        """Pass on the script's bytes as they are."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._buffer) < MAX_BUFFERED_BYTES)
            if self._abandoned:
                return
            end = data.find(b"\n") + 1
            if self._held_lines and end:
                data = data[:end] + self._held_lines + data[end:]
                self._held_lines.clear()
            self._buffer += data
            self._mid_line = not data.endswith(b"\n")
            self._changed.notify_all()

    def write_line(self, text: str) -> None:
        """Add a line of our own, between the script's lines."""
        line = text.encode(errors="backslashreplace") + b"\n"
        with self._changed:
            if not self._mid_line:
                self.write(line)
                return
            if not self._held_lines:
                self._held_until = time.monotonic() + LINE_PATIENCE_S
            self._held_lines += line
            self._changed.notify_all()

    def flush(self, timeout_s: float | None = None) -> bool:
        with self._changed:
            self._release_lines()
            return self._abandoned or self._changed.wait_for(
                lambda: not self._buffer and not self._writing, timeout_s
            )

    def abandon(self) -> None:
        """Drop all output from now on."""
        with self._changed:
            if self._buffer or self._writing:
                self.error = OSError(errno.ETIMEDOUT, "its reader has stalled")
            self._abandoned = True
            self._buffer.clear()
            self._changed.notify_all()

    def _release_lines(self) -> None:
        if self._held_lines:
            self._buffer += b"\n" + self._held_lines
            self._held_lines.clear()
            self._mid_line = False
            self._changed.notify_all()

    def _drain(self) -> None:
        while True:
            self._send(memoryview(self._take()))

    def _take(self) -> bytearray:
        with self._changed:
            self._writing = False
            self._changed.notify_all()
            while True:
                if time.monotonic() >= self._held_until:
                    self._release_lines()
                if self._buffer:
                    break
                self._changed.wait(LINE_PATIENCE_S if self._held_lines else None)
            data, self._buffer, self._writing = self._buffer, bytearray(), True
            self._changed.notify_all()
            return data

    def _send(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self.fd, data) :]
            except BlockingIOError:
                select.select([], [self.fd], [])
            except ConnectionError:
                self.reader_gone = True
                return
            except OSError as error:
                self.error = None if self.is_terminal else error
                return


class Console:
    """Under `2>&1`, or on one terminal, `out` and `err` are one outlet, which keeps their order."""

    def __init__(self, out_fd: int = 1, err_fd: int = 2) -> None:
        for fd in (0, out_fd, err_fd):
            try:
                os.fstat(fd)
            except OSError:  # closed, as by `>&-`: a file of ours must not get its number
                os.dup2(os.open(os.devnull, os.O_RDWR), fd)
                os.set_inheritable(fd, True)
        self.merged = os.path.sameopenfile(out_fd, err_fd)
        self.out = Outlet(out_fd)
        self.err = self.out if self.merged else Outlet(err_fd)

    @property
    def reader_gone(self) -> bool:
        return self.out.reader_gone or self.err.reader_gone

    def flush(self, timeout_s: float | None = None) -> bool:
        return self.out.flush(timeout_s) and self.err.flush(timeout_s)

    def abandon(self) -> None:
        self.out.abandon()
        self.err.abandon()
