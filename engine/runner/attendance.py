"""What pauses a run and for how long, by `--pause-on`, `--wait` and who is there to drive it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ..records.commands import Attend, Command, Go, Hold, Question, Stop
from .controls import Ask, NextMicrobatch, NextStep, ToFinding, TypeInput
from .plan import RunPlan
from .stepping import NAN_RULE, STRAGGLER_S, Cause, PauseCoordinator

LEFT_S = 600.0  # with no --wait: time enough to log in again after a dropped connection
UNSETTLED_S = 5.0  # then a hold is told of, although a rank has yet to pause


@dataclass(frozen=True, kw_only=True)
class Levers:
    """What the run does for us."""

    ask: Callable[[int, Question], None]
    type: Callable[[bytes], None]
    stop: Callable[[str], None]
    say: Callable[[str], None]
    announce: Callable[[str], None]  # a hold, which the user must be told how to attach to


class Attendance:
    """A pause that nobody drives is a hold. Used on the run's thread alone."""

    def __init__(
        self,
        plan: RunPlan,
        pauses: PauseCoordinator,
        levers: Levers,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.pauses = pauses
        self.is_in_lockstep = False  # the script waits for us before each update
        self._plan = plan
        self._levers = levers
        self._clock = clock
        self._is_viewed = self._is_driven = self._is_ending = False
        self._seen: Cause | None = None  # the latest cause that a driver was there for
        self._held_at: float | None = None
        self._is_announced = False
        self._deferred_stop = ""
        pauses.awaits_first_nan = all(ignore.rule != NAN_RULE for ignore in plan.ignores)
        self.attend(is_viewed=plan.interactive, is_driven=plan.interactive)

    def attend(self, is_viewed: bool, is_driven: bool) -> None:
        was_driven, plan, pauses = self._is_driven, self._plan, self.pauses
        self._is_viewed, self._is_driven = is_viewed, is_driven
        usual = "error" if is_driven else "never"
        pause_on = "never" if self._is_ending else plan.pause_on or usual
        # The probe cannot tell that a warning is coming, as it can of an error.
        self.is_in_lockstep = pause_on in ("warning", "spike")
        verdicts: Literal["never", "alarms", "updates"] = "never"
        if pause_on != "never" or plan.stop_on:
            verdicts = "updates" if self.is_in_lockstep else "alarms"
        command = Attend(verdicts=verdicts, keeps_step=is_viewed or pause_on != "never")
        pauses.attend(pause_on, is_driven, command)
        if is_driven:
            self._held_at = None
        elif was_driven:
            self._seen = pauses.cause
            if pauses.cause is None or plan.pause_on == "never":
                self._go_on()

    def obey(self, command: Command) -> None:
        pauses, levers = self.pauses, self._levers
        if isinstance(command, Go):
            pauses.run(command)
        elif isinstance(command, Hold):
            pauses.pause()
        elif isinstance(command, NextMicrobatch):
            pauses.next_microbatch()
        elif isinstance(command, NextStep):
            pauses.next_step(command.track)
        elif isinstance(command, ToFinding):
            pauses.run(Go(), to_finding=True)
        elif isinstance(command, Ask):
            levers.ask(command.rank, command.question())
        elif isinstance(command, TypeInput):
            levers.type(command.text.encode(errors="replace"))
        elif isinstance(command, Stop):
            levers.stop(command.reason)

    def defers_stop(self, reason: str) -> bool:
        """With --pause-on, --fail-fast stops the script at the end of the hold."""
        if self._plan.pause_on and self.pauses.cause:
            self._deferred_stop = self._deferred_stop or reason
        return bool(self._deferred_stop)

    def signalled(self, name: str, is_ending: bool) -> None:
        """The script has had a signal. Its handler may set a flag for the loop to read."""
        if is_ending:
            self._is_ending = True
            self.attend(self._is_viewed, self._is_driven)
        if is_ending or not self._is_driven:
            self._go_on(f"the script has had {name}" if self._held_at is not None else "")

    def tick(self) -> None:
        pauses, cause = self.pauses, self.pauses.cause
        if self._is_driven or pauses.stopping:
            return
        if cause is None or not pauses.paused:
            return
        if self._held_at is None:
            self._held_at, self._is_announced = self._clock(), False
        waited_s, limit_s = self._clock() - self._held_at, self._limit_s()
        if pauses.has_ranks_elsewhere and not cause.is_shared:
            if waited_s > STRAGGLER_S:  # one of our own may only have been late to join
                self._go_on(f"a hold at {cause.name} would leave other launchers' ranks waiting")
        elif waited_s >= limit_s:
            self._go_on(f"nobody has attached in {limit_s:,.10g} s")
        elif not self._is_announced and (pauses.is_settled or waited_s > UNSETTLED_S):
            self._is_announced = True
            self._levers.announce(self._describe(cause, limit_s))

    def _limit_s(self) -> float:
        if self._plan.wait_s is not None:
            return self._plan.wait_s
        return LEFT_S if self._seen is self.pauses.cause else math.inf

    def _describe(self, cause: Cause, limit_s: float) -> str:
        paused = self.pauses.paused.values()
        where = f"paused at step {max(one.step for one in paused)} on {cause.name}"
        if self.pauses.is_late:
            where += ", a step late since a rank had gone ahead into a collective"
        elif all(one.point in ("backward", "before-update") for one in paused):
            where += ", before the optimizer writes"
        until = "until you attach" if math.isinf(limit_s) else f"for up to {limit_s:,.10g} s"
        return f"{where}, {until}"

    def _go_on(self, why: str = "") -> None:
        self._held_at = None
        if why:
            self._levers.say(f"the pause is over: {why}")
        if self._deferred_stop and not self._is_ending:
            self._levers.stop(self._deferred_stop)
        else:
            self.pauses.run(Go())
