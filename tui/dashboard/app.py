"""Wires the panes to the keys and to the clock."""

import asyncio
import os
import signal
from collections.abc import Callable, Coroutine
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any

from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding

from . import keys, questions, theme
from .actions import Actions
from .pacing import Pacer
from .session import Session
from .terminal import forgiving_driver
from .view import View
from .widgets.bar import Bar
from .widgets.prompt import Prompt, Question
from .workspace import Workspace

ASIDE_POLL_S = 1.0


def _palette() -> Any:
    from .palette import Commands  # only when it is opened

    return Commands


class Dashboard(App[None]):
    CSS_PATH = "dashboard.tcss"
    TITLE = "tui"
    AUTO_FOCUS = "Parameters"
    COMMANDS = {_palette}
    # With priority, a key takes effect before the next is routed, however fast they are typed.
    BINDINGS = [
        Binding("ctrl+c,ctrl+q", "interrupt", priority=True),
        *(Binding(c.keys, f"command({i})", priority=True) for i, c in enumerate(keys.COMMANDS)),
    ]

    def __init__(self, session: Session, closing: Callable[[], bool] | None = None) -> None:
        plain = bool(os.environ.get("NO_COLOR"))
        super().__init__(forgiving_driver(self._lose_terminal), ansi_color=plain or None)
        self.session: Session = session
        self.view: View = session.view
        self.failure: Exception | None = None
        sections = keys.help_sections(session.controls is not None)
        self.panes: Workspace = Workspace(session, sections)
        self.prompt = Prompt(self._answered)
        self._footer = Bar(partial(keys.footer, self), id="footer")
        self._closing_test = closing
        self._terminal_lost = False
        self._pacer = Pacer()
        self._woken = asyncio.Event()
        self.animation_level = "none"
        for each in theme.themes():
            self.register_theme(each)
        self.theme = theme.PLAIN if plain else theme.for_terminal()

    def compose(self) -> ComposeResult:
        yield from (self.panes, self.prompt, self._footer)

    def on_mount(self) -> None:
        self.view.on_change = self.repaint
        self.theme_changed_signal.subscribe(self, lambda _: self.repaint())
        self.repaint()
        self.start(self._follow())

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self.run_worker(work)

    def repaint(self) -> None:
        asking = self.prompt.question is not None
        self.prompt.display, self._footer.display = asking, not asking
        self.panes.sync()
        self._footer.sync()

    @property
    def _is_typing(self) -> bool:
        return self.prompt.question is not None and len(self.screen_stack) == 1

    def on_descendant_focus(self) -> None:
        if self._is_typing and self.focused is not self.prompt.field:
            self.prompt.cancel()
        self.repaint()

    async def _follow(self) -> None:
        session, view = self.session, self.view
        while not (self._terminal_lost or self._closing_test and self._closing_test()):
            due = self._pacer.frame_is_due()
            if view.is_behind and (due or self._has_turned()):
                self._pacer.frame_begins()
                session.advance()
                session.poll()
                self.repaint()
            elif session.poll():
                self.repaint()
            if session.quitting and session.is_over:
                break
            self._woken.clear()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._woken.wait(), self._pacer.poll_s)
        self.exit()

    def _has_turned(self) -> bool:
        """Whether the run has paused, resumed or ended, or may have answered a key."""
        now, shown = self.view.history.state(self.view.rank), self.view.state
        answering = now.pause is not None and self._pacer.is_eager
        return answering or (now.state, now.pause) != (shown.state, shown.pause)

    def _expect_news(self) -> None:
        self._pacer.key_pressed()
        self._woken.set()

    async def on_event(self, event: events.Event) -> None:
        if self._is_typing and isinstance(event, events.Key) and event.is_printable:
            self.prompt.insert(event.character or "")  # at once, in order with the bound keys
        else:
            await super().on_event(event)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action != "command":
            return True
        typing = self.prompt.question is not None
        escape = keys.COMMANDS[int(str(parameters[0]))].keys in ("escape", "tab", "shift+tab")
        return len(self.screen_stack) == 1 and (escape or not typing)

    def action_command(self, index: int) -> None:
        command = keys.COMMANDS[index]
        if self.prompt.question is None:
            self.perform(command.run)
        elif command.keys == "escape":
            self.prompt.cancel()

    def perform(self, action: Callable[[Actions], object]) -> None:
        self.view.message = None
        self.view.on_change = lambda: None  # one paint, however much the command changes
        try:
            action(self)
        finally:
            self.view.on_change = self.repaint
        self._expect_news()
        self.repaint()

    def ask(self, question: Question) -> None:
        self.prompt.ask(question)
        self.prompt.display = True
        self.screen.set_focus(self.prompt.field, scroll_visible=False)

    def _answered(self, complaint: str | None) -> None:
        if complaint or self.prompt.question:
            self.view.message = (complaint, "error") if complaint else None
        elif self.view.message and self.view.message[1] == "error":
            self.view.message = None
        if self.prompt.question is None and self.focused is self.prompt.field:
            self.panes.focus_front()
        self._expect_news()
        self.repaint()

    def switch_theme(self) -> None:
        if self.theme == theme.PLAIN:
            self.view.say("NO_COLOR is set, so the terminal's own colours are used.", "muted")
        else:
            self.theme = theme.LIGHT if self.theme == theme.DARK else theme.DARK

    def action_interrupt(self) -> None:
        """Those who follow a log end that with Ctrl-C, and do not mean to end the job."""
        if self.session.seat.is_attached and not self.session.stopping:
            self.detach()
        else:
            self.leave()

    async def action_quit(self) -> None:
        self.leave()

    def leave(self) -> None:
        session = self.session
        if session.is_over or session.stopping:
            self._quit()
        elif not session.seat.drives:
            self.detach()
        elif session.seat.is_attached and self.view.history.state().pause is None:
            self.ask(questions.stop_job(self._quit))
            self.repaint()
        else:
            self._quit()

    def _quit(self) -> None:
        self._expect_news()
        if self.session.quit():
            self.exit()

    def detach(self) -> None:
        if self.session.detach():
            self.exit()

    def step_aside(self, work: Callable[[], str]) -> str:
        """Lends the terminal to `work`. A Ctrl-C there is not meant for our script."""
        handler = signal.signal(signal.SIGINT, lambda *_: None)
        try:
            with self.suspend(), futures.ThreadPoolExecutor(1) as thread:
                outcome = thread.submit(work)
                while not futures.wait([outcome], ASIDE_POLL_S).done:
                    if self._closing_test:
                        self._closing_test()  # which tells a run that its viewer is not stuck
                return outcome.result()
        finally:
            signal.signal(signal.SIGINT, handler)

    def _lose_terminal(self) -> None:
        self._terminal_lost = True

    def _handle_exception(self, error: Exception) -> None:
        """Textual would print the traceback and return. Our caller decides what to do with it."""
        self.failure = self.failure or getattr(error, "error", error)  # a worker's is wrapped
        super()._handle_exception(error)

    def _fatal_error(self) -> None:
        self.panic()
