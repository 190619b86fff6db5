"""Reads past steps back from the files, for a history that has let their detail go."""

import itertools
import threading
from collections.abc import Callable

from ..history.store import Store
from .file import Cursor, RecordingFile
from .format import EntryKind, RecordingError
from .index import Index

MAX_SEGMENTS = 8  # for one question; a wider view is drawn from buckets
CACHED_QUESTIONS = 3  # one paint asks about a range, a step, and the steps before it


class FileArchive:
    def __init__(self) -> None:
        self.files: list[RecordingFile] = []
        self.on_damage: Callable[[str], None] = lambda text: None
        self._indexes: dict[RecordingFile, Index] = {}
        self._stores: dict[tuple[RecordingFile, int], Store] = {}  # the least recently used first
        self._lock = threading.Lock()

    def stores(self, first: int, last: int, rank: int) -> list[Store]:
        # With a launcher for each rank, each file holds one; otherwise one file holds all.
        files = [file for file in self.files if file.origin.rank == rank] or self.files[:1]
        with self._lock:
            try:
                return [store for file in files for store in self._read(file, first, last)]
            except RecordingError as error:
                self.on_damage(str(error))
                return []

    @property
    def _share(self) -> int:
        return max(2, MAX_SEGMENTS // len(self.files))

    def _read(self, file: RecordingFile, first: int, last: int) -> list[Store]:
        index = self._indexes.get(file) or self._indexes.setdefault(file, Index(file))
        offsets = list(itertools.islice(index.segments(first, last), self._share + 1))
        return [] if len(offsets) > self._share else [self._store(file, at) for at in offsets]

    def _store(self, file: RecordingFile, offset: int) -> Store:
        store = self._stores.pop((file, offset), None)
        if store is None:
            store = Store()
            for entry in Cursor(file, offset).entries(one_segment=True):
                if record := file.decode(entry):
                    (store.feed if entry.kind == EntryKind.RECORD else store.add_detail)(record)
        self._stores[file, offset] = store
        if len(self._stores) > CACHED_QUESTIONS * self._share * len(self.files):
            del self._stores[next(iter(self._stores))]
        return store
