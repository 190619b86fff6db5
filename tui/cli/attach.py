"""`tui attach`: the dashboard on a live run, as a client of that run's `tui`."""

import os
import shlex
import signal
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

import click

from engine.history import History
from engine.recording import Recording, RecordingError
from engine.recording.cards import Card, list_runs
from engine.recording.folders import matching_id
from engine.records.run import RunEnded
from engine.runner.attachment import Attachment, Unreachable

from ..text import clean
from .errors import Refusal
from .preflight import on_terminal
from .recording_errors import refusing

DROPPED = "This viewer had stalled or fallen behind, so it has attached again."
LOST = "The run's `tui` has gone, and no more will come."


@click.command()
@click.argument("name", required=False, metavar="[ID]")
@click.option("--drive", is_flag=True, help="Take over from a viewer that is driving.")
def command(name: str | None, drive: bool) -> None:
    """Open the dashboard on a live run, by default the latest. The key D detaches.

    `tui ls` has the ids.
    """
    with refusing():
        card = _find(name)
    if not on_terminal():
        raise Refusal(f"attaching needs a terminal. For the log: tui open --follow {card.id}")
    try:
        viewing = _Viewing(Attachment(card.socket, _our_name(), drive), card.socket)
    except Unreachable as error:
        raise Refusal(f"cannot attach to {card.id}: {error}") from None
    ending: list[int] = []
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT):  # to restore the terminal first
        signal.signal(number, lambda number, _: ending.append(number))
    viewing.show(ending)
    while viewing.successor and not ending and not viewing.has_detached:
        viewing = _Viewing(viewing.successor, card.socket)
        viewing.show(ending, notice=DROPPED)
    with suppress(OSError):  # the terminal may have gone
        click.echo(f"tui: {clean(_parting(card, viewing.history))}", err=True)
    if ending:
        sys.exit(128 + ending[0])


def _find(name: str | None) -> Card:
    if name and Path(name).is_socket():  # as a run logs it when it has no state folder to write to
        return Card(id=shlex.quote(name), socket=name)
    cards = list_runs()
    if name is None:
        live = sorted((card for card in cards if card.is_live), key=lambda card: not card.is_here)
        if not live:
            raise Refusal("no run is live. `tui ls` lists those that `tui open` can show.")
        card = live[0]
    elif run_id := matching_id(name, [card.id for card in cards]):
        card = next(card for card in cards if card.id == run_id)
    else:
        raise Refusal(f"no run has the id {name!r}. `tui ls` lists them.")
    if not card.is_live:
        raise Refusal(f"{card.id} is over ({card.state}). To look at it: tui open {card.id}")
    if not card.socket:
        raise Refusal(f"{card.id} takes no viewers. To watch it: tui open --follow {card.id}")
    if not card.is_here:
        host = shlex.quote(card.host)
        raise Refusal(f"{card.id} is on {host}. Attach there: ssh -t {host} tui attach {card.id}")
    return card


def _our_name() -> str:
    return f"the viewer on {os.ttyname(0)} (pid {os.getpid()})"


def _parting(card: Card, history: History) -> str:
    state = history.state()
    if state.end or state.state == "stopped":
        over = f"the run is over ({state.end.status})" if state.end else "the run was lost"
        return f"{over}. To look again: tui open {card.id}" if card.host else over
    return f"detached. To come back: tui attach {card.id}"


class _Viewing:
    """One attachment, from its history to its end."""

    def __init__(self, attachment: Attachment, path: str) -> None:
        self.history = _past_of(attachment)
        self.successor: Attachment | None = None  # once the run has dropped this one
        self.has_detached = False
        self._attachment = attachment
        self._path = path
        self._is_closed = False
        threading.Thread(target=self._follow, name="attachment", daemon=True).start()

    def show(self, ending: list[int], notice: str = "") -> None:
        from ..dashboard import show

        def is_closing() -> bool:
            self._attachment.say_still_here()
            return bool(ending or self.successor)

        with closing(self._attachment):
            try:
                controls = self._attachment.controls
                self.has_detached = show(self.history, controls, notice=notice, closing=is_closing)
            except Exception as error:
                if os.isatty(0):
                    raise Refusal(f"the dashboard failed with {error!r}; the run goes on") from None
            finally:
                self._is_closed = True

    def _follow(self) -> None:
        for record in self._attachment.records():
            self.history.feed(record)
            if isinstance(record, RunEnded):
                return
        if not self._is_closed:
            try:
                self.successor = Attachment(self._path, _our_name())
            except (Unreachable, OSError):
                self.history.add_notice(LOST, ends_run=True)


def _past_of(attachment: Attachment) -> History:
    start = attachment.start
    try:
        if start.recording:
            return Recording(Path(start.recording)).load_start(start.size_bytes)
        history = History()
    except RecordingError as error:
        history = History()
        history.add_notice(f"The charts begin where you attached: {error}")
    return history
