"""Ends a script at its own pace. Only a user who asks again brings on SIGTERM, and then SIGKILL."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from .companions import Companions, Reach
from .processes import Job, group_of, living, send
from .relay import ENDING, SPREAD_S

ANSWER_S = 3.0  # for the script to reach a backward or step, before KeyboardInterrupt stands in
SAVING_BYTES = 2**20  # a script that writes this much in that time is saving, so it is left alone
NOTICE_S = 1.5  # before we say that we are waiting
ECHO_S = 0.25  # a wrapper such as `timeout` sends one Ctrl-C twice within this time
REPEAT_S = 60.0  # a later Ctrl-C is a new one, as in a sweep where each skips a trial
HANDLER_S = 2.0  # for the script's own answer to a second Ctrl-C, before SIGTERM
LEFTOVERS_S = 10.0  # then we return, and leave the script's other processes to finish
POLL_S = 0.05


class Shutdown:
    """The steps of a shutdown. `tick` takes those that have become due."""

    def __init__(
        self,
        job: Job,
        is_winding_down: Callable[[], bool],
        say: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.has_signalled = False
        self._job = job
        self._is_winding_down = is_winding_down
        self._say = say
        self._clock = clock
        self._asked = False  # by a key of the dashboard
        self._interrupted_at: float | None = None
        self._terminated = False
        self._written_bytes = 0
        self._due: dict[Callable[[], None], float] = {}

    def stop(self, by_user: bool, can_answer: bool) -> None:
        """The probes have been told to stop. Only a script that is training `can_answer`."""
        if by_user and self._asked:
            self._escalate()
            return
        self._asked |= by_user
        self._written_bytes = self._job.written_bytes()
        self._after(ANSWER_S if can_answer else 0, self._interrupt)
        self.expect_end()

    def note_interrupt(self, at: float) -> None:
        """The user has pressed Ctrl-C, and the script has had its SIGINT."""
        since_s = float("inf") if self._interrupted_at is None else at - self._interrupted_at
        if since_s < ECHO_S:
            return
        self._interrupted_at = at
        self._due.pop(self._interrupt, None)
        if self._terminated or self._escalate in self._due:
            self._escalate()
        elif self._asked or since_s < REPEAT_S:
            self._after(HANDLER_S, self._escalate)
        else:
            self.expect_end()

    def expect_end(self) -> None:
        self._after(NOTICE_S, self._tell_of_waiting)

    def tick(self) -> None:
        for step in [step for step, at in self._due.items() if at <= self._clock()]:
            if self._due.pop(step, None) is not None:
                step()

    def _after(self, seconds: float, step: Callable[[], None]) -> None:
        self._due[step] = self._clock() + seconds

    def _interrupt(self) -> None:
        before, self._written_bytes = self._written_bytes, self._job.written_bytes()
        if self._is_winding_down() or self._written_bytes - before >= SAVING_BYTES:
            self._after(ANSWER_S, self._interrupt)
        else:
            self.has_signalled = True
            self._job.signal_group(signal.SIGINT)

    def _escalate(self) -> None:
        self._due.clear()
        self.has_signalled = True
        self._job.signal_all(signal.SIGKILL if self._terminated else signal.SIGTERM)
        self._terminated = True
        self.expect_end()

    def _tell_of_waiting(self) -> None:
        if self._terminated:
            how = "It has had SIGTERM, and Ctrl-C kills it"
        elif self._asked or self._interrupted_at is not None:
            how = "Ctrl-C again terminates it"
        else:
            how = "Ctrl-C interrupts it"
        self._say(f"waiting for the script to end. {how}")

    def end_leftovers(self, companions: Companions, wait: Callable[[], None]) -> None:
        """After a script was cut short, sends SIGTERM to each of its processes that had no signal.

        `wait` lets a moment pass, in which the user may ask for more.
        """
        self._due.clear()
        if not (left := self._job.members()):
            return
        time.sleep(SPREAD_S)
        reach = companions.reach(ENDING, since=0.0)
        if reach is not Reach.EVERY_PROCESS and not self._terminated:
            group_had_one = reach is Reach.GROUP or self.has_signalled
            spared = (os.getpgrp(), self._job.script_pid) if group_had_one else ()
            send(signal.SIGTERM, (p.pid for p in living(left) if group_of(p.pid) not in spared))
        self.expect_end()
        deadline = self._clock() + LEFTOVERS_S
        while (left := living(left)) and self._clock() < deadline:
            wait()
        if left:
            pids = ", ".join(str(process.pid) for process in left)
            self._say(f"these processes of the script have not ended yet, and go on: {pids}")


class ShutdownThread:
    """Runs a `Shutdown`, so that it works while the runner's thread waits on a stalled reader.

    Its methods take no lock, since signal handlers call them.
    """

    def __init__(self, shutdown: Shutdown) -> None:
        self._shutdown = shutdown
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._over = False
        self._thread = threading.Thread(target=self._work, name="shutdown", daemon=True)
        self._thread.start()

    def post(self, call: Callable[[], None]) -> None:
        self._calls.put(call)

    def finish(self, companions: Companions, cut_short: bool) -> None:
        """The script has exited. Returns once its other processes have been seen to."""
        self.post(partial(self._finish, companions, cut_short))
        self._thread.join()

    def _finish(self, companions: Companions, cut_short: bool) -> None:
        self._over = True
        if cut_short:
            self._shutdown.end_leftovers(companions, self._round)

    def _work(self) -> None:
        while not self._over:
            self._round()

    def _round(self) -> None:
        self._shutdown.tick()
        with suppress(Empty):
            self._calls.get(timeout=POLL_S)()
