"""Textual's terminal driver, made to survive a hang-up.

When a write fails, Textual's writer thread dies, and the app then blocks for ever on its queue.
"""

from collections.abc import Callable
from typing import IO, Any

from textual.drivers.linux_driver import LinuxDriver


class _Forgiving:
    def __init__(self, file: IO[str], lost: Callable[[], None]) -> None:
        self._file = file
        self._lost = lost

    def write(self, text: str) -> None:
        try:
            self._file.write(text)
        except OSError:
            self._lost()

    def flush(self) -> None:
        try:
            self._file.flush()
        except OSError:
            self._lost()

    def fileno(self) -> int:
        return self._file.fileno()


def forgiving_driver(lost: Callable[[], None]) -> type[LinuxDriver]:
    """A driver that calls `lost`, on any thread, once the terminal has gone."""

    class ForgivingDriver(LinuxDriver):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            self._file: Any = _Forgiving(self._file, lost)

        def run_input_thread(self) -> None:
            while True:
                try:
                    return super().run_input_thread()
                except UnicodeDecodeError:
                    continue  # a stray byte from the keyboard is no reason to close
                except OSError:
                    return lost()

    return ForgivingDriver
