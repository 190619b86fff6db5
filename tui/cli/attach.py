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
from engine.runner.attachment import Attachment, Unreachable

from ..text import clean
from .errors import Refusal
from .preflight import on_terminal
from .recording_errors import refusing

DROPPED = "This viewer had stalled or fallen behind, so it has attached again."
ENDING = (signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT)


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
    ending: list[int] = []
    reopening = f". To look again: tui open {card.id}" if card.recording else ""
    history, is_again = None, False
    while history is None:
        try:
            attachment = Attachment(card.socket, _our_name(), takes_over=drive and not is_again)
        except Unreachable as error:
            if is_again:
                raise Refusal(f"the run has gone{reopening}") from None
            raise Refusal(f"cannot attach to {card.id}: {error}") from None
        for number in ENDING:  # so that the terminal is restored first
            signal.signal(number, lambda number, _: ending.append(number))
        with closing(attachment):
            history = _view(attachment, ending, notice=DROPPED * is_again)
        is_again = True
    parting = f"detached. To come back: tui attach {card.id}"
    if end := history.state().end:
        parting = f"the run is over ({end.status}){reopening}"
    with suppress(OSError):  # the terminal may have gone
        click.echo(f"tui: {clean(parting)}", err=True)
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
    else:
        run_id, path = matching_id(name, [card.id for card in cards]), os.path.realpath(name)
        named = [card for card in cards if card.id == run_id or card.recording == path]
        if not named:
            raise Refusal(f"no run has the id {name!r}. `tui ls` lists them.")
        card = named[0]
    if not card.is_live:
        raise Refusal(f"{card.id} is over ({card.state}). To look at it: tui open {card.id}")
    if not card.socket:
        raise Refusal(f"{card.id} takes no viewers. To watch it: tui open --follow {card.id}")
    if not card.is_here:
        host = shlex.quote(card.host)
        raise Refusal(f"{card.id} is on {host}. Attach there: ssh -t {host} tui attach {card.id}")
    return card


def _our_name() -> str:
    where = ""
    with suppress(OSError):  # inside a container, the host's terminal has no name
        where = f" on {os.ttyname(0)}"
    return f"the viewer{where} (pid {os.getpid()})"


def _view(attachment: Attachment, ending: list[int], notice: str) -> History | None:
    """Shows the dashboard. Gives None if it has closed because the run no longer sends to us."""
    from ..dashboard import show

    history = _past_of(attachment)
    is_dropped = threading.Event()

    def follow() -> None:
        for record in attachment.records():
            history.feed(record)
        if history.state().end is None:
            is_dropped.set()

    def is_closing() -> bool:
        attachment.say_still_here()
        return bool(ending) or is_dropped.is_set()

    threading.Thread(target=follow, name="attachment", daemon=True).start()
    try:
        detached = show(history, attachment.controls, notice=notice, closing=is_closing)
    except Exception as error:
        if os.isatty(0):
            raise Refusal(f"the dashboard failed with {error!r}; the run goes on") from None
        return history
    return None if is_dropped.is_set() and not (detached or ending) else history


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
