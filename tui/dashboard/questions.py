"""What the prompt can ask."""

from collections.abc import Callable
from typing import Any

from engine.conditions import NAMES

from ..text import counted
from .panes.table import TablePane
from .session import Session
from .spans import tail
from .widgets.prompt import Question

DEBUGGER_PROMPTS = ("(Pdb) ", "(Pdb++) ", "ipdb> ")
LEAVES_DEBUGGER = ("c", "cont", "continue", "q", "quit", "exit")
QUESTION_CELLS = 40


def go_to(session: Session) -> Question:
    hint = (
        "a past step" if session.is_over else "a later step runs to it, an earlier one looks back"
    )
    return Question("go to step", session.go_to, hint)


def run_until(session: Session) -> Question:
    return Question(
        "run until", session.run_until, "loss > 5; also logged names, " + " ".join(NAMES[1:])
    )


def restart(session: Session, start: Callable[[int | None], object]) -> Question:
    cursor = session.view.cursor
    return Question(
        "restart and run to step",
        lambda text: start(session.restart_target(text)),
        "Enter alone starts over, Esc cancels",
        "" if cursor is None else str(cursor),
    )


def risk_files(session: Session, files: list[str], go_on: Callable[[], object]) -> Question:
    """The header names the files for as long as this is asked."""
    session.files_at_risk = files

    def decline() -> None:
        session.files_at_risk = []
        session.view.say("Not restarted. The files are as they were.", "muted")

    def answer(text: str) -> None:
        if _is_yes(text):
            session.files_at_risk = []
            go_on()
        else:
            decline()

    label = f"restart and risk {counted(len(files), 'file')}? [y/N]"
    return Question(label, answer, "Enter alone means no", cancel=decline)


def stop_job(stop: Callable[[], object]) -> Question:
    hint = "Enter alone means no; then D leaves it running"
    return Question("stop the running job? [y/N]", lambda text: _is_yes(text) and stop(), hint)


def _is_yes(text: str) -> bool:
    return text.strip().lower() in ("y", "yes")


def filter_table(table: TablePane[Any]) -> Question:
    return Question(
        "filter",
        table.filter_by,
        "part of a name or of a rule; * stands for any text",
        table.pattern,
        changed=table.filter_by,
        cancel=lambda: table.filter_by(""),
    )


def python(session: Session) -> Question:
    hint = "Python, or where, up, down; ↑ recalls, Esc leaves"
    return Question(">>>", session.evaluate, hint, ask_again=lambda source: True)


def script_input(session: Session) -> Question:
    asked = session.view.history.open_line() or ""

    def still_debugging(answer: str) -> bool:
        return asked.endswith(DEBUGGER_PROMPTS) and answer.strip() not in LEAVES_DEBUGGER

    label = tail(asked.strip(), QUESTION_CELLS) or "input"
    hint = "a line for the script; Esc leaves"
    return Question(label, session.send_input, hint, ask_again=still_debugging)
