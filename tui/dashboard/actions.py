"""What the keys and the palette may use of the app, which imports them and not the reverse."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from textual.screen import Screen

from .session import Session
from .view import View
from .widgets.prompt import Question
from .workspace import Workspace


class Actions(Protocol):
    session: Session
    view: View
    panes: Workspace

    @property
    def screen(self) -> Screen[object]: ...

    def ask(self, question: Question) -> None: ...

    def start(self, work: Coroutine[Any, Any, None]) -> None: ...

    def perform(self, action: Callable[["Actions"], object]) -> None: ...

    def repaint(self) -> None: ...

    def switch_theme(self) -> None: ...

    def leave(self) -> None: ...

    def detach(self) -> None: ...

    def step_aside(self, work: Callable[[], str]) -> str: ...
