"""Takes records through the shard combiner, the rules and the redactor, to the sinks."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..records.base import Record
from ..records.run import (
    AwaitingVerdict,
    Finding,
    Hello,
    Output,
    Paused,
    RunEnded,
    Source,
    Unchecked,
)
from ..records.shards import ShardCombiner
from ..records.trends import Suspicion
from ..rules.ledger import Ignore
from ..rules.stages import StageJudges
from .excerpts import Excerpts, read_source
from .processes import surroundings
from .redaction import OutputRedactor, Redactor

Sink = Callable[[Record], None]
MAX_HELD_S = 1.0  # a process that waits for us must not wait on another rank's shard for longer
_OTHER_MACHINES = "the ranks on other machines: each machine needs a `tui run` of its own"


class Pipeline:
    def __init__(self, ignores: Sequence[Ignore], redactor: Redactor) -> None:
        self.sinks: list[Sink] = []
        self.screen: Sink | None = None  # the one of `sinks` that writes nothing
        self.sink_failed = False
        self._redactor = redactor
        self._output = OutputRedactor(redactor)
        self._excerpts = Excerpts(redactor)
        self._is_one_rank = "LOCAL_RANK" in os.environ  # torchrun has started us
        self._combiner = ShardCombiner(elsewhere=self._is_one_rank)
        self._first_step: int | None = None  # of the scripts whose shards it combines
        self._judges = StageJudges(ignores)
        self._held = 0
        self._held_since = 0.0

    def feed(self, record: Record) -> None:
        """Take a probe's record."""
        if isinstance(record, AwaitingVerdict | Paused):
            self._held += 1
            self._held_since = time.monotonic()
        for whole in self._combiner.feed(record):
            self.judge(whole)

    def end_stages(self, stages: Sequence[int]) -> None:
        for stage in stages:
            self._release_shards()
            self._emit_news(self._judges.end(stage))

    def meet(self, hello: Hello) -> Hello:
        """Call it while the process waits for its welcome, and feed the result.

        A launcher may give its script secrets that our own command line does not show.
        """
        folder, variables = surroundings(hello.pid)
        self._redactor.learn(variables)
        self._redactor.text(read_source(os.path.join(folder, *hello.argv[:1])) or "")
        if hello.first_step != self._first_step:
            self._first_step = hello.first_step
            self._combiner = ShardCombiner(elsewhere=self._is_one_rank or hello.spans_machines)
        if hello.spans_machines and not self._is_one_rank:
            self.emit(Unchecked(key="other machines", text=_OTHER_MACHINES))
        return replace(hello, argv=self._redactor.arguments(hello.argv))

    def add_output(self, output: Output) -> None:
        for ready in self._output.feed(output):
            self._deliver(ready)

    def tick(self) -> None:
        for ready in self._output.release(only_idle=True):
            self._deliver(ready)
        if self._held and time.monotonic() - self._held_since > MAX_HELD_S:
            self._release_shards()

    def flush(self) -> None:
        self._release_shards()
        for ready in self._output.release(only_idle=False):
            self._deliver(ready)

    def _release_shards(self) -> None:
        for record in self._combiner.flush():
            self.judge(record)

    def judge(self, record: Record) -> None:
        """Take a record that waits for no shard."""
        if isinstance(record, Source):
            self._excerpts.offer(record)
            return
        if isinstance(record, AwaitingVerdict | Paused):
            self._held -= 1
        if isinstance(record, Paused) and record.place:
            self._add_source(record.place.file, record.place.line)
        news = self._judges.feed(record)
        if isinstance(record, RunEnded):
            self._emit_news([*news, record])
        else:
            self.emit(self._judges.kept_apart(record) if isinstance(record, Unchecked) else record)
            self._emit_news(news)

    def _emit_news(self, news: Sequence[Record]) -> None:
        for item in news:
            finding = item.finding if isinstance(item, Suspicion) else item
            if isinstance(finding, Finding) and finding.file:
                self._add_source(finding.file, finding.line or 1)
            self.emit(item)

    def emit(self, record: Record) -> None:
        """Take a record that no rule reads."""
        self._deliver(self._redactor.record(record))

    def _add_source(self, file: str, line: int) -> None:
        if sources := self._excerpts.around(file, line):
            self._deliver(*sources)

    def _deliver(self, record: Record, for_the_screen: Record | None = None) -> None:
        failures = []
        for sink in self.sinks:
            try:
                sink(for_the_screen if for_the_screen and sink is self.screen else record)
            except Exception as error:  # our failure must not end the run
                failures.append((sink, error))
        if failures:
            self.sink_failed = True
            self.sinks = [s for s in self.sinks if all(s is not sink for sink, _ in failures)]
        for sink, failure in failures:
            name = getattr(sink, "__qualname__", type(sink).__name__)
            text = f"{name}: switched off after an internal error ({failure!r})"
            self.emit(Unchecked(key=f"sink {name}", text=text))
