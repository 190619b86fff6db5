"""One line of input, in the footer's place."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.content import Content
from textual.widgets import Input, Label

from ..spans import safe

MAX_REMEMBERED = 500


@dataclass(frozen=True)
class Question:
    label: str
    submit: Callable[[str], object]  # raises ValueError, in words for the user, to ask again
    hint: str = ""
    initial: str = ""
    changed: Callable[[str], None] | None = None
    cancel: Callable[[], None] | None = None
    ask_again: Callable[[str], bool] = lambda answer: False


class Field(Input):
    BINDINGS = [replace(key, priority=True) for key in Binding.make_bindings(Input.BINDINGS)]


class Prompt(Horizontal):
    BINDINGS = [
        Binding("enter", "submit", priority=True),
        Binding("up", "recall(-1)", priority=True),
        Binding("down", "recall(1)", priority=True),
    ]

    def __init__(self, answered: Callable[[str | None], None]) -> None:
        """`answered` is called after each answer or cancellation, with what was wrong with it."""
        super().__init__()
        self.question: Question | None = None
        self.field = Field(compact=True, select_on_focus=False)
        self.field.cursor_blink = False  # a paused dashboard has nothing to paint
        self._label = Label()
        self._answered = answered
        self._earlier: dict[str, list[str]] = {}
        self._back = 0
        self._draft = ""

    def compose(self) -> ComposeResult:
        yield self._label
        yield self.field

    def ask(self, question: Question) -> None:
        if self.question and self.question.cancel:
            self.question.cancel()
        self.question, self._back = question, 0
        self._label.update(Content(safe(question.label)))
        self.field.placeholder = question.hint
        self._fill(question.initial)

    def _fill(self, text: str) -> None:
        self.field.value = text
        self.field.cursor_position = len(text)

    def cancel(self) -> None:
        question, self.question = self.question, None
        if question and question.cancel:
            question.cancel()
        self._answered(None)

    def on_input_changed(self, event: Input.Changed) -> None:
        if self.question and self.question.changed:
            self.question.changed(event.value)

    def insert(self, text: str) -> None:
        self.field.replace(text, *sorted(self.field.selection))

    def action_submit(self) -> None:
        question, text = self.question, self.field.value
        if question is None:
            return
        again = question.ask_again(text)
        try:
            question.submit(text)
        except ValueError as error:
            self._answered(str(error))
            return
        earlier = self._earlier.setdefault(question.label, [])
        if text.strip() and earlier[-1:] != [text]:
            earlier[:] = [*earlier[-MAX_REMEMBERED:], text]
        self._back = 0
        if again:
            self._fill("")
        else:
            self.question = None
        self._answered(None)

    def action_recall(self, direction: int) -> None:
        earlier = self._earlier.get(self.question.label, []) if self.question else []
        if self._back == 0:
            self._draft = self.field.value
        self._back = min(max(self._back - direction, 0), len(earlier))
        self._fill(earlier[-self._back] if self._back else self._draft)
