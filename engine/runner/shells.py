"""Keeps a shell script from going on to its next line after we have stopped its training.

The script exits with 0, so the shell would take it for finished, and publish or delete its files.
Killing the shell at once would run its EXIT trap while the script is still saving. So the shell is
suspended, and ended once the script has gone.
"""

import itertools
import os
import signal
import threading
from collections.abc import Iterable
from contextlib import suppress

import psutil

from .processes import lineage, living, send, unreaped_return_code

_SHELLS = {"sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "fish", "csh", "tcsh", "busybox"}
_SHELLS |= {"make", "gmake", "just", "xargs"}


class HeldShells:
    def __init__(self, command_pid: int) -> None:
        self.return_code: int | None = None  # of what they were waiting for, once we have ended one
        self._command_pid = command_pid
        self._held: dict[psutil.Process, set[psutil.Process]] = {}  # the children to wait for
        self._lock = threading.Lock()

    def hold(self, pids: Iterable[int]) -> None:
        """Suspends the shells between these processes and the run's command."""
        lines = [lineage(pid, self._command_pid) for pid in pids]
        with self._lock:
            for shell, child in (pair for line in lines for pair in itertools.pairwise(line)):
                if _is_shell(shell):
                    self._held.setdefault(shell, set()).add(child)
                    send(signal.SIGSTOP, [shell.pid])

    def tick(self) -> None:
        with self._lock:
            for shell in [shell for shell, children in self._held.items() if not living(children)]:
                children = self._held.pop(shell)
                if self.return_code is None:  # an outer shell sees only how we ended the inner one
                    codes = (unreaped_return_code(child.pid) for child in children)
                    self.return_code = next(filter(None, codes), 0)
                with suppress(psutil.Error):
                    shell.terminate()
                    shell.resume()

    def release(self) -> None:
        with self._lock:
            send(signal.SIGCONT, (shell.pid for shell in living(self._held)))
            self._held.clear()


def _is_shell(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return os.path.basename(process.exe()) in _SHELLS
    return False
