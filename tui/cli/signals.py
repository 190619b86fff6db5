"""Signals sent to `tui run`. The script has a session of its own, so they reach it through us."""

import os
import signal
from collections.abc import Callable
from types import FrameType

from engine.runner.live import LiveRun

FORWARDED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT)


class Signals:
    def __init__(self) -> None:
        self.asked_to_end = False
        self.hung_up = False
        self._run: LiveRun | None = None
        self._early: list[int] = []
        self._terminals = [fd for fd in (0, 1, 2) if os.isatty(fd)]
        self._take(*FORWARDED, signal.SIGINT)
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup, which the script inherits
            return
        self._take(signal.SIGHUP)

    def direct_to(self, run: LiveRun) -> None:
        self._run = run
        while self._early:  # those that came while the script was being started
            self._handle(self._early.pop(0), None)

    def follow_the_terminal(self) -> None:
        """Pass on resizing and Ctrl-Z, which the dashboard would take for itself."""
        self._take(signal.SIGWINCH, signal.SIGTSTP)

    def drop_lost_terminal(self) -> bool:
        """Writes to a terminal that has closed raise, so send them nowhere."""
        for fd in [fd for fd in self._terminals if not os.isatty(fd)]:
            self.hung_up = True
            self._terminals.remove(fd)
            with open(os.devnull, "r+b") as nowhere:
                os.dup2(nowhere.fileno(), fd)
        return self.hung_up

    def _take(self, *numbers: int) -> None:
        for number in numbers:
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        run = self._run
        if run is None:
            self._early.append(number)
            return
        self.asked_to_end |= number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)
        actions: dict[int, Callable[[], None]] = {
            signal.SIGINT: run.interrupt,
            signal.SIGWINCH: run.resize,
            signal.SIGHUP: lambda: self._hang_up(run),
            signal.SIGTSTP: lambda: _suspend(run),
        }
        actions.get(number, lambda: run.forward(number))()

    def _hang_up(self, run: LiveRun) -> None:
        self.hung_up = run.hung_up = True
        self.drop_lost_terminal()


def _suspend(run: LiveRun) -> None:
    run.signal_all(signal.SIGSTOP)
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)  # returns at `fg` or `bg`
    signal.signal(signal.SIGTSTP, handler)
    run.signal_all(signal.SIGCONT)
