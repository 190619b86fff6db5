"""Passes a signal that we got on to the script, unless it has had that signal already."""

import os
import signal
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from .companions import Companions, Reach
from .processes import Job, group_of, send

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP)
SPREAD_S = 0.3  # for a scheduler to get round to every process of the job
LATENESS_S = 1.0  # our own handler can run this much later than a companion's


class SignalRelay:
    """Works on a thread of its own. Its methods take no lock, since signal handlers call them."""

    def __init__(
        self, job: Job, companions: Companions, receivers: Callable[[int, bool], list[int] | None]
    ) -> None:
        """`receivers` is `Launcher.receivers`."""
        self._job = job
        self._companions = companions
        self._receivers = receivers
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._closed = False
        threading.Thread(target=self._work, name="signals", daemon=True).start()

    def pass_on(self, number: int) -> None:
        received_at = time.monotonic()
        self.then(lambda: self._deliver(number, received_at))

    def then(self, call: Callable[[], None]) -> None:
        """Calls it once the script has had every signal so far."""
        self._calls.put(call)

    def close(self) -> None:
        """The script has exited, and its pid may be given to another process."""
        self._closed = True
        self._calls.put(None)

    def _work(self) -> None:
        for call in iter(self._calls.get, None):
            call()

    def _deliver(self, number: int, received_at: float) -> None:
        time.sleep(max(0.0, received_at + SPREAD_S - time.monotonic()))
        reach = self._companions.reach([number], since=received_at - LATENESS_S)
        if self._closed or reach is Reach.EVERY_PROCESS:
            return
        if reach is Reach.GROUP and group_of(self._job.script_pid) == os.getpgrp():
            return
        receivers = self._receivers(number, reach is Reach.GROUP)
        if receivers is None:
            self._job.signal_group(number)
        else:
            send(number, receivers)
