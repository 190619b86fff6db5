"""Makes one run out of the files that a job's launchers wrote, one for each rank."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from ..records.base import Record
from ..records.loop import Backward, ParamInfo, Params, Step
from ..records.run import Finding, Output, RunEnded, RunStarted, Unchecked
from ..records.shards import LOCAL_NORMS, ShardCombiner
from ..records.trends import Suspicion
from ..rules import RULES
from ..rules.judge import Judge
from ..rules.ledger import Ignore
from .thinning import without_columns

JOINT_IDS = 1_000_000  # findings made here are numbered from this, clear of the launchers' own
_NORMS = ("grad_norm", "delta_norm", "weight_norm")


class _WholeNorms:
    """Combines shards' norms, also in records whose columns were thinned away.

    Those go through the combiner with their totals as one column. That is right only if every
    parameter is sharded over the same ranks; otherwise their norms are given as missing.
    """

    _ALL = -1  # the id of that column

    def __init__(self) -> None:
        self._combiner = ShardCombiner()
        self._layouts: dict[int, set[tuple[int, ...]]] = {}  # by rank

    def feed(self, record: Record) -> list[Record]:
        layouts = self._layouts.setdefault(record.rank, set())
        if isinstance(record, Params) and record.params:
            layouts.update(tuple(p.shard_ranks if p.shard_ranks[1:] else ()) for p in record.params)
            whole: ParamInfo = replace(record.params[0], id=self._ALL)
            if len(whole.shard_ranks) > 1:
                ready = self._combiner.feed(replace(record, params=[*record.params, whole]))
                return self._cleared(ready)
        elif isinstance(record, Backward | Step) and not record.params and any(layouts):
            totals = [name for name in _NORMS if hasattr(record, name)]
            column = {f"{name}s": [getattr(record, name)] for name in totals}
            column["params"] = [self._ALL]
            record = replace(record, **(dict.fromkeys(totals) if len(layouts) > 1 else column))
        return self._cleared(self._combiner.feed(record))

    def flush(self) -> list[Record]:
        return self._cleared(self._combiner.flush())

    def _cleared(self, records: list[Record]) -> list[Record]:
        for index, record in enumerate(records):
            if isinstance(record, Params):
                real = [info for info in record.params if info.id != self._ALL]
                records[index] = replace(record, params=real)
            elif isinstance(record, Backward | Step) and record.params == [self._ALL]:
                records[index] = without_columns(record)
        return records


class Merger:
    """`judged`: apply the rules that compare ranks, which no single launcher could."""

    def __init__(self, world_size: int, judged: bool) -> None:
        self.sharded = False  # if so, no one file holds the true norms
        self._shards = _WholeNorms()
        self._world_size = world_size
        self._judged = judged
        self._judge: Judge | None = None
        self._started = False
        self._ends: dict[int, RunEnded] = {}
        self._ids: dict[tuple[int, int], int] = {}  # a rank and its own id: the merged id
        self._causes: dict[Hashable, int] = {}
        self._alike: Counter[Hashable] = Counter()
        self._reports: dict[int, dict[int, Finding]] = {}  # by merged id, then rank

    def feed(self, rank: int, record: Record) -> list[Record]:
        if isinstance(record, RunStarted):
            return self._start(record)
        if isinstance(record, RunEnded):
            self._ends[rank] = record
            return []
        if isinstance(record, Finding):
            return [self._merged(rank, record)]
        if isinstance(record, Suspicion):  # each launcher numbers its own
            own = record.finding
            return [replace(record, finding=replace(own, id=own.id * self._world_size + rank))]
        if isinstance(record, Unchecked) and record.key == LOCAL_NORMS:
            self.sharded = True
            return []
        if isinstance(record, Output | Unchecked):
            return [replace(record, rank=record.rank or rank)]
        return self._with_judgements(self._shards.feed(record))

    def _with_judgements(self, records: list[Record]) -> list[Record]:
        return [item for record in records for item in (record, *self._judgement(record))]

    def finish(self, files: int) -> list[Record]:
        return self._with_judgements(self._shards.flush()) + self._end(files)

    def _end(self, files: int) -> list[Record]:
        """The run has an end if every file has one, or if any launcher failed."""
        ends = [self._ends[rank] for rank in sorted(self._ends)]
        failed = [rank for rank in sorted(self._ends) if self._ends[rank].status == "failed"]
        if failed:
            # The others are sent SIGTERM by torchrun once one has failed.
            rank = min(failed, key=lambda rank: self._ends[rank].signal == "SIGTERM")
            end = self._ends[rank]
            end = replace(end, message=": ".join(filter(None, [f"rank {rank}", end.message])))
        elif len(ends) == files:
            end = min(ends, key=lambda end: end.status == "completed")
        else:
            return []
        end = replace(
            end,
            backward_calls=ends[0].backward_calls,
            optimizer_steps=ends[0].optimizer_steps,
            duration_s=max(end.duration_s for end in ends),
        )
        return [*self._judgement(end), end]

    def _start(self, run: RunStarted) -> list[Record]:
        if self._started:
            return []
        self._started = True
        run = replace(run, nproc=self._world_size)
        if self._judged:
            ignores = [Ignore(*text.split(":", 1)) for text in run.ignores]
            rules = [rule for rule in RULES if rule.compares]
            self._judge = Judge(ignores, rules, only_compares=True)
        return [run, *self._judgement(run)]

    def _judgement(self, record: Record) -> list[Record]:
        return [
            replace(item, id=JOINT_IDS + item.id) if isinstance(item, Finding) else item
            for item in (self._judge.feed(record) if self._judge else ())
        ]

    def _merged(self, rank: int, finding: Finding) -> Finding:
        if (rank, finding.id) not in self._ids:
            origin = finding.test, finding.script
            cause = finding.rule, finding.file, finding.line, origin, tuple(finding.subjects)
            self._alike[rank, cause] += 1  # what one launcher kept apart stays apart
            nth = cause, self._alike[rank, cause]
            self._ids[rank, finding.id] = self._causes.setdefault(nth, len(self._causes))
        merged_id = self._ids[rank, finding.id]
        reports = self._reports.setdefault(merged_id, {})
        reports[rank] = finding
        standing = {rank: report for rank, report in reports.items() if not report.withdrawn}
        first = min(
            standing.values(), key=lambda f: (f.severity != "error", f.step), default=finding
        )
        ranks = {each for rank, report in standing.items() for each in report.ranks or [rank]}
        return replace(first, id=merged_id, ranks=sorted(ranks))  # a node's file has several
