"""Ends a script: by asking, then with SIGINT, SIGTERM and SIGKILL."""

import signal
import threading
from collections.abc import Callable

from .processes import ProcessTree, signal_group

ANSWER_S = 3.0  # for the probes to reach a point at which they can stop
CLEAN_UP_S = 10.0  # for `finally` blocks and atexit handlers
TERMINATE_S = 3.0
# A script that is saving a checkpoint does not hang: it gets more time, up to five minutes.
SAVING_BYTES = 2**20
MAX_CLEAN_UP_ROUNDS = 30


class Shutdown:
    """Has its own thread, so that it works while the runner's waits on a stalled reader."""

    def __init__(self, pid: int, tree: ProcessTree) -> None:
        self.last_signal: signal.Signals | None = None
        self._pid = pid
        self._tree = tree
        self._changed = threading.Condition()
        self._begun = self._answered = self._ended = False
        self._hurries = 0

    def begin(self, ask: Callable[[], None] | None) -> None:
        """`ask` tells the probes to stop; without it, SIGINT comes first. A repeat escalates."""
        with self._changed:
            self._hurries += self._begun
            self._changed.notify_all()
            if not self._begun:
                self._begun = True
                threading.Thread(target=self._escalate, args=(ask,), daemon=True).start()

    def answered(self) -> None:
        with self._changed:
            self._answered = True
            self._changed.notify_all()

    def ended(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _escalate(self, ask: Callable[[], None] | None) -> None:
        self._tree.refresh()  # while the script still links us to its children
        if ask:
            ask()
            self._wait(ANSWER_S, lambda: self._answered)
        if not (ask and self._answered):
            self._send(signal.SIGINT)
        for _ in range(MAX_CLEAN_UP_ROUNDS):
            before = self._tree.written_bytes()
            if self._wait(CLEAN_UP_S) or self._tree.written_bytes() - before < SAVING_BYTES:
                break
        self._send(signal.SIGTERM)
        self._wait(TERMINATE_S)
        self._send(signal.SIGKILL)

    def _wait(self, seconds: float, until: Callable[[], bool] = lambda: False) -> bool:
        """False if the time ran out."""
        with self._changed:
            early = self._changed.wait_for(lambda: self._ended or self._hurries or until(), seconds)
            if not until():
                self._hurries = max(self._hurries - 1, 0)
            return bool(early)

    def _send(self, number: signal.Signals) -> None:
        if self._ended:
            return
        self.last_signal = number
        if number == signal.SIGINT:  # as a terminal does; torchrun passes it on to its ranks
            signal_group(self._pid, number)
        else:
            self._tree.send(number)
