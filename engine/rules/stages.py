"""Judges each script of a run as if it had run alone."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..records.base import Record
from ..records.loop import Backward, SkippedStep, Step
from ..records.run import (
    UNWATCHED,
    Finding,
    Hello,
    Leaving,
    RunEnded,
    RunStarted,
    Status,
    Stopping,
    Unchecked,
)
from ..records.schedules import UnusedOptimizer
from ..records.shards import LOCAL_NORMS
from ..records.trends import Suspicion
from .judge import Judge
from .ledger import MAX_FINDINGS_A_RULE, Ignore

MAX_SCRIPT_CHARACTERS = 100
_TRACE = "trace"  # that a script ended before the step of --trace-step
_OF_THE_WHOLE_RUN = (UNWATCHED, LOCAL_NORMS, _TRACE)  # keys of `Unchecked`


@dataclass
class _Stage:
    judge: Judge
    number: int = 0
    script: str | None = None  # None until a process has said hello
    status: Status = "completed"
    ids: dict[tuple[type, int], int] = field(default_factory=dict)  # its own ids: the run's


class StageJudges:
    """Records come with the run's step numbers, and `Hello` says to which stage a rank belongs."""

    def __init__(self, ignores: Sequence[Ignore]) -> None:
        self._ignores = ignores
        self._run: RunStarted | None = None
        self._stages: dict[int, _Stage] = {}
        self._by_rank: dict[int, _Stage] = {}
        self._upcoming: _Stage | None = None  # for what a script sends before its hello
        self._has_several = self._may_have_trained = False
        self._awaits_trace: Unchecked | None = None
        self._unnamed: dict[int, Finding] = {}  # with their script, for when there is a second
        self._unused: UnusedOptimizer | None = None
        self._next_ids: Counter[type] = Counter()
        self._admitted: Counter[tuple[type, str, str]] = Counter()

    def feed(self, record: Record) -> list[Record]:
        """As `Judge.feed`."""
        if isinstance(record, RunStarted):
            self._run = record
            return []
        if isinstance(record, RunEnded):
            return self._end_run(record)
        if isinstance(record, UnusedOptimizer):  # a helper's, if any script trains
            self._unused = self._unused or record
            return []
        news = self._welcome(record) if isinstance(record, Hello) else []
        stage = self._stage_of(record)
        if isinstance(record, Backward | Step | SkippedStep):
            self._may_have_trained = True
        elif isinstance(record, Unchecked):
            self._may_have_trained |= record.key == UNWATCHED
            self._awaits_trace = record if record.key == _TRACE else self._awaits_trace
        elif isinstance(record, Stopping):
            stage.status = "stopped"
        elif isinstance(record, Leaving) and record.error:
            stage.status = "failed"
        return news + self._judged(stage, record)

    def kept_apart(self, note: Unchecked) -> Unchecked:
        """A probe's note, with a key under which it does not replace another script's."""
        return _kept_apart(note, self._by_rank.get(note.rank))

    def end(self, number: int) -> list[Record]:
        """A later script has begun, and all the processes of this stage have left."""
        stage = self._stages.pop(number)
        self._by_rank = {rank: its for rank, its in self._by_rank.items() if its is not stage}
        news = self._judged(stage, RunEnded(status=stage.status, exit_code=0))
        if note := self._awaits_trace:  # the next script may reach it
            self._awaits_trace = None
            news.append(replace(note, text=""))
        return news

    def _end_run(self, end: RunEnded) -> list[Record]:
        news = []
        if self._unused and not self._may_have_trained:
            news += self._judged(self._stage_of(self._unused), self._unused)
        for stage in filter(None, [*self._stages.values(), self._upcoming]):
            # A launcher may go on after a script has failed.
            status = stage.status if end.status == "completed" else end.status
            news += self._judged(stage, replace(end, status=status))
        return news

    def _stage_of(self, record: Record) -> _Stage:
        return self._by_rank.get(record.rank) or self._next_stage()

    def _next_stage(self) -> _Stage:
        if self._upcoming is None:
            self._upcoming = _Stage(Judge(self._ignores))
            if self._run:
                self._upcoming.judge.feed(self._run)
        return self._upcoming

    def _welcome(self, hello: Hello) -> list[Record]:
        if hello.stage not in self._stages:
            stage, self._upcoming = self._next_stage(), None
            stage.number, stage.script = hello.stage, script_name(hello.argv)
            self._stages[hello.stage] = stage
        self._by_rank[hello.rank] = self._stages[hello.stage]
        self._has_several |= hello.stage > 0
        return [self._unnamed.pop(id) for id in list(self._unnamed)] if self._has_several else []

    def _judged(self, stage: _Stage, record: Record) -> list[Record]:
        news: list[Record] = []
        for item in stage.judge.feed(record):
            if isinstance(item, Suspicion):
                if finding := self._for_the_run(stage, item.finding, Suspicion):
                    news.append(replace(item, finding=finding))
            elif isinstance(item, Finding):
                news += filter(None, [self._for_the_run(stage, item, Finding)])
            else:
                news.append(_kept_apart(item, stage) if isinstance(item, Unchecked) else item)
        return news

    def _for_the_run(self, stage: _Stage, finding: Finding, kind: type) -> Finding | None:
        """None once a long sweep has given that rule as many findings as one script may have."""
        if (kind, finding.id) not in stage.ids:
            family = kind, finding.rule, finding.severity
            if stage.number and self._admitted[family] >= MAX_FINDINGS_A_RULE:
                return None
            self._admitted[family] += 1
            stage.ids[kind, finding.id] = self._next_ids[kind]
            self._next_ids[kind] += 1
        finding = replace(finding, id=stage.ids[kind, finding.id])
        named = replace(finding, script=stage.script or None)
        if self._has_several:
            return named
        if kind is Finding and stage.script:
            self._unnamed[finding.id] = named
        return finding


def script_name(argv: Sequence[str]) -> str:
    """With its arguments, which tell the runs of a sweep apart."""
    text = shlex.join(argv)
    return text if len(text) <= MAX_SCRIPT_CHARACTERS else text[:MAX_SCRIPT_CHARACTERS] + "..."


def _kept_apart(note: Unchecked, stage: _Stage | None) -> Unchecked:
    if not (stage and stage.number) or note.key in _OF_THE_WHOLE_RUN:
        return note
    return replace(note, key=f"stage {stage.number} {note.key}")
