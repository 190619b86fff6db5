"""What the user can ask of the script, and why it sometimes cannot be done."""

import asyncio
import time
from collections.abc import Callable, Collection
from typing import Protocol

from engine.conditions import ConditionError
from engine.history import History
from engine.recording.comparison import Comparison
from engine.records.inspection import Evaluation
from engine.records.viewers import Seat
from engine.runner.controls import Controls

from .spans import Span
from .view import View

SILENCE_S = 0.7  # after an unfinished line, before we suggest that the script waits for input
QUIET_S = 10.0
QUIET_STEPS = 3
MAX_EXCHANGES = 200
STOP_POLL_S = 0.05
NOT_DRIVING: Span = ("You can take over once the other viewer has gone.", "warning")


class Restarter(Protocol):
    """Both calls may block."""

    def files_at_risk(self) -> list[str]:
        """What the script has written so far, the largest file first."""

    def restart(self, step: int | None) -> tuple[History, Controls, Comparison | None]:
        """For a script that has ended. The comparison with its losses goes on as it runs."""


class Session:
    def __init__(self, view: View, controls: Controls | None, restarter: Restarter | None) -> None:
        self.view = view
        self.controls = controls
        self.restarter = restarter
        self.quitting = False
        self.detached = False  # the dashboard has closed, or is about to, and the script goes on
        self.stopping = False
        self.restarting = False
        self.question: str | None = None  # the line on which the script seems to wait for input
        self.is_quiet = False  # for so long that it may be in an input() with no prompt
        self.repeat_note: Span | None = None
        self.exchanges: list[tuple[str, int | Evaluation]] = []  # with the request, till answered
        self.files_at_risk: list[str] = []  # while the user is asked about them
        self._comparison: Comparison | None = None
        self._heard = (view.history.version, time.monotonic())

    @property
    def is_over(self) -> bool:
        """No script is left to wait for."""
        return not self.restarting and (self.controls is None or self.view.ended)

    @property
    def seat(self) -> Seat:
        return self.view.history.seat()

    @property
    def has_input(self) -> bool:
        """Whether the script's stdin is the dashboard's to type to."""
        return not (self.is_over or self.seat.is_attached)

    def live(self) -> Controls | None:
        """The controls; or else None, and the user is told why."""
        if self.controls is None:
            self.view.say("This is a recording: ← and → move through its steps.")
        elif self.restarting and self.view.ended:
            self.view.say("The script is restarting.")
        elif self.view.ended:
            self.view.say("The script has ended" + (": r restarts it." if self.restarter else "."))
        elif self.seat.other_driver:
            self.view.say(*NOT_DRIVING)
        else:
            return self.controls
        return None

    def _run(self, command: Callable[[Controls], None]) -> None:
        if controls := self.live():
            command(controls)
            self.view.go_to(None)

    def toggle(self) -> None:
        paused = self.view.history.state().state == "paused"
        starting = self.view.state.state == "starting"
        self._run(lambda controls: controls.resume() if paused or starting else controls.pause())

    def next_step(self) -> None:
        self._run(lambda controls: controls.next_step(self.view.track))

    def next_microbatch(self) -> None:
        self._run(lambda controls: controls.next_microbatch())

    def next_finding(self) -> None:
        if self.is_over:
            self.view.select_next_finding()
        else:
            self._run(lambda controls: controls.run_to_finding())

    def go_to(self, text: str) -> None:
        """Runs to a step that is yet to end, and looks back at any other."""
        step, state = _step_in(text), self.view.history.state()
        mid_step = state.pause is not None and state.pause.point != "step"
        ahead = state.step is None or step > state.step or (step == state.step and mid_step)
        if ahead and not self.is_over:
            self._run(lambda controls: controls.run_to(step))
        elif step > self.view.last:
            raise ValueError(f"The last step is {self.view.last}.")
        else:
            self.view.go_to(step)

    def run_until(self, condition: str) -> None:
        try:
            self._run(lambda controls: controls.run_until(condition))
        except ConditionError as error:
            raise ValueError(str(error)) from None

    def stop(self) -> None:
        if controls := self.live():
            self.stopping = True
            controls.stop()
            self.view.on_change()

    def quit(self) -> bool:
        """Whether to close now. Otherwise close once `is_over`."""
        insisting, self.quitting = self.quitting, True
        if self.controls and not self.view.ended and (insisting or not self.stopping):
            self.stop()
        return self.is_over or insisting

    def detach(self) -> bool:
        """Whether to close now."""
        if self.restarting:
            self.view.say("The script is restarting.")
        elif self.controls is None:
            self.view.say("This is a recording: q closes it.")
        else:
            self.detached = not self.view.ended
            return True
        return False

    def restart_target(self, text: str) -> int | None:
        return _step_in(text) if text.strip() else None

    async def restart(self, step: int | None, agreed: Collection[str]) -> list[str]:
        """Restarts, unless that puts other files at risk than those `agreed`: then returns them."""
        if self.restarter is None or self.restarting:
            return []
        self.restarting = True
        self.view.on_change()
        try:
            return await self._restart(self.restarter, step, set(agreed))
        except Exception as error:  # the old run is still there to look at
            self.view.message = (f"Could not restart: {error}", "error")
            return []
        finally:
            self.restarting = False
            self.view.on_change()

    async def _restart(self, restarter: Restarter, step: int | None, agreed: set[str]) -> list[str]:
        files = await asyncio.to_thread(restarter.files_at_risk)
        if agreed.issuperset(files) and not self.view.ended:
            if not self.stopping:
                self.stop()
            while not self.view.ended:
                await asyncio.sleep(STOP_POLL_S)
            files = await asyncio.to_thread(restarter.files_at_risk)  # it may save as it stops
        if self.quitting:
            return []
        if not agreed.issuperset(files):
            return files
        history, self.controls, self._comparison = await asyncio.to_thread(restarter.restart, step)
        self._collect_answers()
        self.exchanges = [pair for pair in self.exchanges if not isinstance(pair[1], int)]
        self.repeat_note, self.stopping = None, False
        self.view.watch(history)
        self.advance()
        if self.quitting:
            self.stop()
        return []

    def evaluate(self, source: str) -> None:
        if not source.strip() or not (controls := self.live()):
            return
        if self.view.history.state(self.view.table_rank).pause is None:
            raise ValueError("Python runs in the paused script: press Esc, then space to pause.")
        self.exchanges.append((source, controls.evaluate(source, self.view.table_rank)))
        del self.exchanges[:-MAX_EXCHANGES]

    def send_input(self, text: str) -> None:
        if controls := self.live():
            controls.send_input(text + "\n")

    def poll(self) -> bool:
        """Notices a silent script, and how a restart compares. True if there is news."""
        history, now = self.view.history, time.monotonic()
        if history.version != self._heard[0]:
            self._heard = (history.version, now)
        state, before = self.view.state, (self.question, self.is_quiet, self.repeat_note)
        if self._comparison and (state.pause or self.view.ended):
            self.repeat_note = _repeat_note(self._comparison)
        silence_s = 0.0 if state.pause or not self.has_input else now - self._heard[1]
        self.question = history.open_line() if silence_s >= SILENCE_S else None
        step_s = 1 / state.steps_per_s if state.steps_per_s else 0.0
        self.is_quiet = silence_s >= max(QUIET_S, QUIET_STEPS * step_s)
        return (self.question, self.is_quiet, self.repeat_note) != before

    def advance(self) -> None:
        if self.view.message == NOT_DRIVING and not self.seat.other_driver:
            self.view.message = None
        self.view.advance()
        self._collect_answers()

    def _collect_answers(self) -> None:
        for index, (source, request) in enumerate(self.exchanges):
            answer = self.view.history.answer(request) if isinstance(request, int) else None
            if isinstance(answer, Evaluation):
                self.exchanges[index] = (source, answer)
                self.view.follow_prompt(answer)


def _repeat_note(found: Comparison) -> Span | None:
    shared, parting = found.last_shared_step, found.parting
    if parting:
        text = f"Restarted, but the losses did not repeat: they differ from step {parting.step} on."
        return text, "warning"
    if shared is None:
        return None
    return f"Restarted: the losses repeat the earlier run up to step {shared}.", "good"


def _step_in(text: str) -> int:
    digits = text.strip().replace(",", "").replace("_", "")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 16):
        raise ValueError(f"{text.strip()!r} is not a step: type a whole number, such as 40.")
    return int(digits)
