"""Takes records through the shard combiner and the rules, to the sinks."""

import os
import stat
import time
import tokenize
from collections.abc import Callable, Sequence

from ..records.base import Record
from ..records.run import AwaitingVerdict, Finding, Paused, RunEnded, Source, Unchecked
from ..records.shards import ShardCombiner
from ..rules.judge import Ignore, Judge

Sink = Callable[[Record], None]
MAX_SOURCE_BYTES = 2**20
MAX_SOURCES = 200
MAX_HELD_S = 1.0  # a process that waits for us must not wait on another rank's shard for longer


class Pipeline:
    def __init__(self, ignores: Sequence[Ignore]) -> None:
        self.sinks: list[Sink] = []
        self._combiner = ShardCombiner(elsewhere="LOCAL_RANK" in os.environ)  # under torchrun
        self._judge = Judge(ignores)
        self._sources: set[str] = set()
        self._held = 0
        self._held_since = 0.0

    def feed(self, record: Record) -> None:
        """Take a probe's record."""
        if isinstance(record, AwaitingVerdict | Paused):
            self._held += 1
            self._held_since = time.monotonic()
        for whole in self._combiner.feed(record):
            self.judge(whole)

    def tick(self) -> None:
        if self._held and time.monotonic() - self._held_since > MAX_HELD_S:
            self.flush()

    def flush(self) -> None:
        for record in self._combiner.flush():
            self.judge(record)

    def judge(self, record: Record) -> None:
        """Take a record that waits for no shard."""
        if isinstance(record, Source):
            if record.file in self._sources:
                return
            self._sources.add(record.file)
        elif isinstance(record, AwaitingVerdict | Paused):
            self._held -= 1
        news = self._judge.feed(record)
        if not isinstance(record, RunEnded):
            self.emit(record)
        for item in news:
            if isinstance(item, Finding) and item.file:
                self._add_source(item.file)
            self.emit(item)
        if isinstance(record, RunEnded):
            self.emit(record)

    def emit(self, record: Record) -> None:
        """Take a record that no rule reads."""
        failures = []
        for sink in self.sinks:
            try:
                sink(record)
            except Exception as error:  # our failure must not end the run
                failures.append((sink, error))
        if failures:
            self.sinks = [s for s in self.sinks if all(s is not sink for sink, _ in failures)]
        for sink, failure in failures:
            name = getattr(sink, "__qualname__", type(sink).__name__)
            text = f"{name}: switched off after an internal error ({failure!r})"
            self.emit(Unchecked(key=f"sink {name}", text=text))

    def _add_source(self, file: str) -> None:
        if file in self._sources or len(self._sources) >= MAX_SOURCES:
            return
        self._sources.add(file)
        try:
            info = os.stat(file)
            if not stat.S_ISREG(info.st_mode) or info.st_size > MAX_SOURCE_BYTES:
                return
            with tokenize.open(file) as source:
                text = source.read()
        except (OSError, SyntaxError, ValueError):  # the finding stands without it
            return
        self.emit(Source(file=file, text=text))
