"""Ends a script: by asking, then with SIGINT, SIGTERM and SIGKILL."""

import signal
import threading
import time
from collections.abc import Callable

from .processes import ProcessTree, signal_group

ANSWER_S = 3.0  # for the probes to reach a point at which they can stop
CLEAN_UP_S = 10.0  # for `finally` blocks and atexit handlers
TERMINATE_S = 3.0
# A script that is saving a checkpoint does not hang: it gets more time, up to five minutes.
SAVING_BYTES = 2**20
MAX_CLEAN_UP_ROUNDS = 30
POLL_S = 0.02


class Shutdown:
    """Has its own thread, so that it works while the runner's waits on a stalled reader.

    It takes no lock, since signal handlers call it.
    """

    def __init__(self, pid: int, tree: ProcessTree) -> None:
        self.answered = False  # every probe has said that it is stopping
        self.last_signal: signal.Signals | None = None
        self._pid = pid
        self._tree = tree
        self._begun = self._exited = False
        self._hurries = 0

    def begin(self, ask: Callable[[], None] | None) -> None:
        """`ask` tells the probes to stop; without it, SIGINT comes first. A repeat escalates."""
        if self._begun or self._exited:
            self._hurries += 1
        else:
            self._begun = True
            threading.Thread(target=self._escalate, args=(ask,), daemon=True).start()

    def script_exited(self, sweep: bool) -> None:
        """With `sweep`, returns once its other processes have ended too."""
        self._exited = True
        if sweep:
            self._tree.send(signal.SIGTERM)
            self._let_clean_up(until=lambda: not self._tree.refresh())
            self._tree.send(signal.SIGKILL)
            self._hurries = 0
            self._wait(TERMINATE_S, until=lambda: not self._tree.refresh())

    def _escalate(self, ask: Callable[[], None] | None) -> None:
        self._tree.refresh()  # while the script still links us to its children
        if ask:
            ask()
            self._wait(ANSWER_S, until=lambda: self.answered or self._exited)
        if not (ask and self.answered):
            self._send(signal.SIGINT)
        self._let_clean_up(until=lambda: self._exited)
        self._send(signal.SIGTERM)
        self._wait(TERMINATE_S, until=lambda: self._exited)
        self._send(signal.SIGKILL)

    def _let_clean_up(self, until: Callable[[], bool]) -> None:
        for _ in range(MAX_CLEAN_UP_ROUNDS):
            before = self._tree.written_bytes()
            if self._wait(CLEAN_UP_S, until) or self._tree.written_bytes() - before < SAVING_BYTES:
                return

    def _wait(self, seconds: float, until: Callable[[], bool]) -> bool:
        """False if the time ran out."""
        deadline = time.monotonic() + seconds
        while not until():
            if self._hurries:
                self._hurries -= 1
                break
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_S)
        return True

    def _send(self, number: signal.Signals) -> None:
        if self._exited:
            return
        self.last_signal = number
        if number == signal.SIGINT:  # as a terminal does; torchrun passes it on to its ranks
            signal_group(self._pid, number)
        else:
            self._tree.send(number)
