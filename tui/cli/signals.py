"""Signals sent to `tui run`. None of them ends us: we stay to see the script end, and report."""

import os
import signal
from collections.abc import Iterable
from functools import cache
from itertools import filterfalse
from types import FrameType

from engine.runner.companions import RELAYED
from engine.runner.live import LiveRun
from engine.runner.relay import ENDING


class Signals:
    def __init__(self) -> None:
        self.asked_to_end = False
        self.hung_up = False
        self._run: LiveRun | None = None
        self._early: list[int] = []
        self._terminals = [fd for fd in (0, 1, 2) if os.isatty(fd)]
        # As by nohup or a shell script's `&`. The script may still set a handler, so we listen.
        self.ignored = _ignored_at_the_start()
        self._take(RELAYED)

    def direct_to(self, run: LiveRun) -> None:
        self._run = run
        while self._early:  # those that came while the script was being started
            self._handle(self._early.pop(0), None)

    def follow_the_terminal(self) -> None:
        """Pass on resizing and Ctrl-Z, which the dashboard would take for itself."""
        self._take(filterfalse(_is_ignored, (signal.SIGWINCH, signal.SIGTSTP)))

    def drop_lost_terminal(self) -> bool:
        """Writes to a terminal that has closed raise, so send them nowhere."""
        for fd in [fd for fd in self._terminals if not os.isatty(fd)]:
            self.hung_up = True
            self._terminals.remove(fd)
            with open(os.devnull, "r+b") as nowhere:
                os.dup2(nowhere.fileno(), fd)
        return self.hung_up

    def _take(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        run = self._run
        if run is None:
            self._early.append(number)
        elif number in self.ignored:
            run.pass_on_ignored(number)
        elif number == signal.SIGWINCH:
            run.resize()
        elif number == signal.SIGTSTP:
            _suspend(run)
        elif number == signal.SIGHUP and run.plan.interactive:  # its terminal is ours, and stays
            self.hung_up = run.hung_up = True
            self.drop_lost_terminal()
        else:
            self.asked_to_end |= number in ENDING
            run.pass_on(number)


@cache
def _ignored_at_the_start() -> frozenset[int]:
    """Asked once: a replay's second try would find our own handlers in their place."""
    return frozenset(filter(_is_ignored, RELAYED))


def _is_ignored(number: int) -> bool:
    return signal.getsignal(number) == signal.SIG_IGN


def _suspend(run: LiveRun) -> None:
    run.signal_all(signal.SIGSTOP)
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)  # returns at `fg` or `bg`
    signal.signal(signal.SIGTSTP, handler)
    run.signal_all(signal.SIGCONT)
