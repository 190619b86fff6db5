"""Opens a recorded run: as a stream of records, or straight into a history."""

import copy
import heapq
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..history import History
from ..records.base import Columnar, Record
from ..records.run import Finding, RunEnded, Unchecked
from ..records.shards import LOCAL_NORMS
from .archive import FileArchive
from .file import Cursor, Entry, RecordingFile, this_host
from .folders import run_with_id, runs_in, state_folder
from .format import EntryKind, RecordingError
from .index import Index
from .launchers import JOINT_IDS, Merger
from .summaries import MAX_PRINTING
from .thinning import restored

POLL_S = 0.1
TAIL_SEGMENTS = 6  # read in full on opening; the rest comes from summaries
PROMPT_FRAMES = 20_000  # whose checksums are tested before the first chart, in under a second
PROMPT_BYTES = 256 * 2**20

Item = tuple[int, Record]  # an `EntryKind`, and the record


class _LauncherFile:
    """One launcher's file, and how far it has been read."""

    def __init__(self, path: Path) -> None:
        self.file = RecordingFile(path)
        self.cursor = Cursor(self.file)
        self.ended = False
        self._step = 0

    def may_grow(self) -> bool:
        """Another host's lock may not be visible here."""
        origin = self.file.origin
        elsewhere = origin.host not in (0, this_host())
        return not self.ended and (elsewhere or self.file.being_written())

    def read(self, final: bool, restore: bool) -> Iterator[tuple[int, int, Item]]:
        """With the step reached, and the launcher's rank."""
        entries = self.cursor.entries(to_the_cut=final, until=self.file.size)
        decoded = (
            (entry.kind, record, len(entry.body))
            for entry in entries
            if (record := self.file.decode(entry))
        )
        for kind, record, _ in restored(decoded) if restore else decoded:
            self.ended |= isinstance(record, RunEnded)
            if isinstance(record, Columnar):
                self._step = record.step
            yield self._step, self.file.origin.rank, (kind, record)


class Recording:
    """`path` is a file, a run's id, a folder for its latest run, or None for the latest of all.

    It is read once. Every method raises `RecordingError` for a file that cannot be read.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.stop = threading.Event()  # ends following
        self._folder: Path | None = None  # where more launchers may appear
        if path is None or path.is_dir():
            folder = path or state_folder()
            runs = runs_in(folder, strict=True)
            if not runs:
                raise RecordingError(f"there is no recording in {folder}. `tui run` makes one.")
            paths, self._folder = runs[-1], runs[-1][0].parent
        elif not os.path.lexists(path) and (run := run_with_id(str(path))):
            paths, self._folder = run, run[0].parent
        else:
            paths = [path]
        self._open(paths)

    def _open(self, paths: list[Path]) -> None:
        self._launchers = [_LauncherFile(one) for one in paths]
        self._archive = FileArchive()
        self._merger: Merger | None = None
        self._merge(judged=True)
        self._discover()

    @property
    def paths(self) -> list[Path]:
        return [launcher.file.path for launcher in self._launchers]

    @property
    def created_at(self) -> float:
        return self._launchers[0].file.origin.created_at

    def again(self) -> "Recording":
        """The same run, to be read from its start."""
        fresh = copy.copy(self)
        fresh._open(self.paths)
        return fresh

    def _merge(self, judged: bool) -> None:
        origin = self._launchers[0].file.origin
        if self._folder and origin.job:
            self._merger = Merger(origin.world_size, judged)

    def _discover(self) -> None:
        if self._folder and self._missing_ranks():
            known = {path.resolve() for path in self.paths}
            for run in runs_in(self._folder):
                if known & {path.resolve() for path in run}:
                    self._launchers += [
                        _LauncherFile(path) for path in run if path.resolve() not in known
                    ]
        self._archive.files = [launcher.file for launcher in self._launchers if not self._sharded]

    def _missing_ranks(self) -> int:
        world_size = self._launchers[0].file.origin.world_size
        return max(0, world_size - len(self._launchers)) if self._merger else 0

    def is_whole(self) -> bool:
        """Once it has been read: whether it has every rank, and the end of each."""
        return not self._missing_ranks() and all(launcher.ended for launcher in self._launchers)

    def verify(self) -> None:
        for launcher in self._launchers:
            launcher.file.verify()

    def notices(self) -> list[str]:
        """What is amiss, once it has been read."""
        notices = []
        for launcher in self._launchers:
            name = launcher.file.path.name
            if launcher.ended:
                pass
            elif launcher.file.being_written():
                notices.append(
                    f"{name} is still being written: `tui open --follow` keeps up with it."
                )
            else:
                notices.append(f"{name} is cut short: it is read up to its last whole record.")
            if count := launcher.file.unreadable_records:
                notices.append(f"{name}: records that this release cannot read: {count:,}.")
        if missing := self._missing_ranks():
            notices.append(
                f"Ranks with no recording here: {missing:,} of {missing + len(self.paths):,}."
            )
        return notices

    def records(self, follow: bool = False) -> Iterator[Record]:
        """All of them in order, each with its columns if the file has them anywhere."""
        return (record for _, record in self._items(follow, restore=True))

    def _items(self, follow: bool, restore: bool = False) -> Iterator[Item]:
        while follow and any(launcher.may_grow() for launcher in self._launchers):
            yield from self._round(final=False, restore=restore)
            if self.stop.wait(POLL_S):
                return
            self._discover()
        yield from self._round(final=True, restore=restore)
        for record in self._merger.finish(len(self._launchers)) if self._merger else ():
            yield EntryKind.RECORD, record

    def _round(self, final: bool, restore: bool = False) -> Iterator[Item]:
        """What the files hold by now, with the ranks kept in step."""
        reads = [launcher.read(final, restore) for launcher in self._launchers]
        for _, rank, (kind, record) in heapq.merge(*reads, key=lambda read: read[0]):
            if self._merger and kind == EntryKind.RECORD:
                yield from ((kind, merged) for merged in self._merger.feed(rank, record))
            elif not self._sharded:
                yield kind, record
        if self._sharded:
            self._archive.files = []

    @property
    def _sharded(self) -> bool:
        return self._merger is not None and self._merger.sharded

    def load(self, follow: bool = False) -> History:
        """Ready to draw. What takes longer goes on in the background, until `stop` is set."""
        history = History()
        history.archive, self._archive.on_damage = self._archive, history.add_notice
        share = len(self._launchers)
        verified = all(
            launcher.file.verify(PROMPT_FRAMES // share, PROMPT_BYTES // share)
            for launcher in self._launchers
        )
        skipped = self._load_summaries(history)
        if follow:
            _fill(history, self._round(final=False))
            _in_background(history, lambda: self._load_rest(history, follow))
        else:
            self._load_rest(history, follow)
        if skipped and self._merger:
            _in_background(history, lambda: self._judge_jointly(history, follow))
        elif not verified:
            _in_background(history, self.verify)
        return history

    def load_start(self, size: int) -> History:
        """What a live run's file held at that size. The run itself sends what has come since."""
        history = History()
        history.archive, self._archive.on_damage = self._archive, history.add_notice
        file = self._launchers[0].file
        file.limit = size
        self._load_summaries(history)
        _fill(history, self._round(final=False))
        file.limit = None
        return history

    def _load_summaries(self, history: History) -> bool:
        """Whether they stood in for any records."""
        indexes = [Index(launcher.file) for launcher in self._launchers]
        plans = [index.without_tail(-(-TAIL_SEGMENTS // len(indexes))) for index in indexes]
        if not any(spans for spans, _ in plans):
            return False
        if self._merger and _holds_shards(indexes[0]):
            return False
        self._merge(judged=False)
        for launcher, index, (spans, tail) in zip(self._launchers, indexes, plans, strict=True):
            launcher.cursor.offset = tail
            printing: list[int] = []
            for summary in map(index.checked_summary, spans):
                for one in summary.series:
                    history.add_buckets((one.metric, one.rank, one.track, one.name), one.rows)
                self._load_entries(history, launcher, index.landmarks(summary.landmarks))
                printing += summary.printing
            limit = -(-MAX_PRINTING // len(indexes))
            self._load_entries(history, launcher, index.last_output(printing, limit))
        return True

    def _load_entries(
        self, history: History, launcher: _LauncherFile, entries: Iterable[Entry]
    ) -> None:
        merger, rank = self._merger, launcher.file.origin.rank
        for entry in entries:
            record = launcher.file.decode(entry)
            if record and entry.kind == EntryKind.DETAIL:
                history.add_detail(record)
            elif record:
                launcher.ended |= isinstance(record, RunEnded)
                for merged in merger.feed(rank, record) if merger else [record]:
                    history.feed(merged, charted=False)

    def _load_rest(self, history: History, follow: bool) -> None:
        _fill(history, self._items(follow))
        for notice in self.notices():
            history.add_notice(notice, ends_run=history.state().end is None)

    def _judge_jointly(self, history: History, follow: bool) -> None:
        """The rules that compare ranks need the records that the summaries stood in for."""
        for _, record in self.again()._items(follow):
            if self.stop.is_set():
                return
            if isinstance(record, Finding) and record.id >= JOINT_IDS:
                history.feed(record)


def _holds_shards(index: Index) -> bool:
    """Then its summaries are of this rank's norms alone, and cannot stand for the run's."""
    places = [place for span in index.cover() for place in index.summary(span.offset).landmarks]
    records = map(index.file.decode, index.landmarks(places))
    return any(isinstance(record, Unchecked) and record.key == LOCAL_NORMS for record in records)


def _fill(history: History, items: Iterable[Item]) -> None:
    for kind, record in items:
        (history.feed if kind == EntryKind.RECORD else history.add_detail)(record)


def _in_background(history: History, work: Callable[[], object]) -> None:
    def run() -> None:
        try:
            work()
        except RecordingError as error:
            history.add_notice(str(error), ends_run=True)

    threading.Thread(target=run, name="recording", daemon=True).start()
