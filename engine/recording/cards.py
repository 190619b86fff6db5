"""A run's card: a small file in the state folder that says where the run stands, and lives.

With the cards, a listing reads no recording and asks no process, so it is quick, cannot hang on a
stalled run, and sees the runs of other hosts that share the folder.
"""

import contextlib
import itertools
import json
import os
import socket
import threading
import time

import msgspec
import psutil

from ..records.base import Record
from ..records.loop import Backward, Step
from ..records.run import Finding, Paused, Resumed, RunEnded, RunStarted
from .file import HEARTBEAT_S, UNDECODABLE, Cursor, RecordingFile
from .folders import CARD_SUFFIX, card_path, cards_folder, listing, recordings_by_id
from .format import PREAMBLE, RecordingError
from .index import Index

REFRESH_S = 1.0  # of the step on a card
SILENCE_S = 6 * HEARTBEAT_S  # which leaves room for another host's clock
CLOSE_S = 5.0  # the most that our exit waits for a stalled file server
LIVE = ("running", "paused", "stalled")


class Card(msgspec.Struct, kw_only=True):
    id: str
    state: str = "running"  # one of `LIVE`, the status of its end, or "killed" if it has none
    step: int | None = None
    argv: list[str] = []
    cwd: str = ""
    errors: int | None = 0  # None: not known
    warnings: int | None = 0
    host: str = ""
    pid: int = 0  # of its `tui`
    socket: str = ""  # where viewers connect, on that host
    started_at: float = 0.0  # Unix time
    updated_at: float = 0.0
    recording: str | None = None

    @property
    def is_live(self) -> bool:
        return self.state in LIVE

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()


class _Tally:
    """Keeps a card up with a run's records."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self._paused: set[int] = set()
        self._severities: dict[int, str] = {}

    def feed(self, record: Record) -> bool:
        """Whether more than the step has changed."""
        card = self.card
        if isinstance(record, Backward | Step):
            card.step = max(card.step or 0, record.step)
            return False
        if isinstance(record, RunStarted):
            card.argv, card.cwd, card.started_at = record.argv, record.cwd, record.started_at
        elif isinstance(record, Paused | Resumed):
            (self._paused.add if isinstance(record, Paused) else self._paused.discard)(record.rank)
            card.state = "paused" if self._paused else "running"
        elif isinstance(record, Finding):
            severity = "" if record.withdrawn else record.severity
            if self._severities.get(record.id) == severity:
                return False
            self._severities[record.id] = severity
            severities = list(self._severities.values())
            card.errors, card.warnings = severities.count("error"), severities.count("warning")
        elif isinstance(record, RunEnded):
            card.state = record.status
        else:
            return False
        return True


class CardWriter:
    """A sink. It writes on a thread of its own, and whatever happens to the file, a run goes on."""

    def __init__(self, run_id: str, viewers_socket: str) -> None:
        host = socket.gethostname()
        self._card = Card(id=run_id, host=host, pid=os.getpid(), socket=viewers_socket)
        self._tally = _Tally(self._card)
        self._changed = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="card", daemon=True)
        self.is_listed = False

    def feed(self, record: Record) -> None:
        if self._tally.feed(record):
            if isinstance(record, RunStarted):
                self._write()
                self._thread.start()
            else:
                self._changed.set()

    def close(self) -> None:
        """After `RunEnded`."""
        if self._thread.is_alive():
            self._thread.join(CLOSE_S)

    def _keep(self) -> None:
        card, step, is_live = self._card, None, True
        while is_live:
            has_changed = self._changed.wait(REFRESH_S)
            self._changed.clear()
            is_live = card.is_live
            is_old = abs(time.time() - card.updated_at) > HEARTBEAT_S
            if has_changed or is_old or card.step != step or not is_live:
                step = card.step
                self._write()

    def _write(self) -> None:
        self._card.updated_at = time.time()
        with contextlib.suppress(OSError):
            _save(self._card)
            self.is_listed = True


def _save(card: Card) -> None:
    path = card_path(card.id)
    path.parent.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    path.parent.mkdir(exist_ok=True, mode=0o700)
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps(msgspec.structs.asdict(card)))
    unfinished.replace(path)


def list_runs() -> list[Card]:
    """The live ones first, and the latest first among them and among the rest."""
    recordings = recordings_by_id()
    cards = {}
    for path in listing(cards_folder(), CARD_SUFFIX):
        with contextlib.suppress(OSError, ValueError, *UNDECODABLE):
            card = msgspec.convert(json.loads(path.read_bytes()), Card)
            card.state = _true_state(card)
            if card.is_live or card.id in recordings:
                cards[card.id] = card
    for run_id, path in recordings.items():
        with contextlib.suppress(RecordingError):
            if run_id not in cards:
                cards[run_id] = _card_from_recording(run_id, RecordingFile(path))
            cards[run_id].recording = str(path)
    return sorted(cards.values(), key=lambda card: (not card.is_live, -card.started_at))


def _true_state(card: Card) -> str:
    """A run that is killed leaves its card as it was."""
    if not card.is_live:
        return card.state
    is_silent = time.time() - card.updated_at > SILENCE_S
    if not card.is_here:
        return "killed" if is_silent else card.state
    with contextlib.suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(card.pid)
        # A process that began after the card's last change has only been given the same pid.
        is_same = process.create_time() < card.updated_at + HEARTBEAT_S
        if is_same and (status := process.status()) != psutil.STATUS_ZOMBIE:
            return "stalled" if is_silent or status == psutil.STATUS_STOPPED else card.state
    # A container may have our host's name, but pids of its own.
    return card.state if _is_listening(card.socket) else "killed"


def _is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        with contextlib.suppress(OSError):
            return probe.connect_ex(path) == 0
    return False


def _card_from_recording(run_id: str, file: RecordingFile) -> Card:
    """For one that was copied in, or made by an earlier release. Only its two ends are read."""
    tally = _Tally(Card(id=run_id, started_at=file.origin.created_at))
    _, tail = Index(file).without_tail(1)
    first = itertools.islice(Cursor(file).entries(), 1)
    for entry in itertools.chain(first, Cursor(file, tail).entries(to_the_cut=True)):
        if record := file.decode(entry):
            tally.feed(record)
    card = tally.card
    if tail > len(PREAMBLE):
        card.errors = card.warnings = None
    if not card.is_live:
        with contextlib.suppress(OSError):
            _save(card)  # for the next listing
    elif not file.being_written():
        card.state = "killed"
    return card
