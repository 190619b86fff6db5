"""Runs the rules over a run's records, and keeps the findings."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePath

from msgspec.structs import replace

from ..records.base import Record
from ..records.loop import TestStarted
from ..records.run import Finding, Hello, RunEnded, RunStarted, Unchecked
from . import RULES
from .base import Context, Rule

MAX_FINDINGS_A_RULE = 200  # further causes add to the count of the rule's last finding


@dataclass(frozen=True)
class Ignore:
    """`RULE[:GLOB]`. The glob is tried on each subject, and on the finding's file."""

    rule: str
    glob: str = "*"

    def matches(self, text: str) -> bool:
        return text == self.glob or fnmatchcase(text, self.glob)  # names may hold brackets


class Ledger:
    """One finding for each cause, with repeats counted and ranks merged."""

    def __init__(self, ignores: Sequence[Ignore]) -> None:
        self.several_ranks = False
        self.news: list[Record] = []
        self.by_id: list[Finding] = []
        self._ignores = ignores
        self._ids: dict[str, dict[tuple[Hashable, str | None], int]] = {}
        self._announced_counts: list[int] = []

    def add(self, cause: Hashable, finding: Finding) -> None:
        kept = self._without_ignored(finding)
        if kept is None:
            return
        ids = self._ids.setdefault(kept.rule, {})
        key = (cause, kept.test)
        if key not in ids and len(ids) >= MAX_FINDINGS_A_RULE:
            key = next(reversed(ids))
            if kept.severity == "error":
                self.by_id[ids[key]] = replace(self.by_id[ids[key]], severity="error")
        ranks = kept.ranks or ([kept.rank] if self.several_ranks else [])
        if key not in ids:
            ids[key] = len(self.by_id)
            self.by_id.append(kept)
            self._announced_counts.append(0)
        elif not (first := self.by_id[ids[key]]).withdrawn:
            self._repeat(first, kept, ranks)
            return
        self._announce(replace(kept, id=ids[key], ranks=ranks))

    def _repeat(self, first: Finding, repeat: Finding, ranks: list[int]) -> None:
        if not set(ranks) <= set(first.ranks):
            merged = sorted({*first.ranks, *ranks})
            self._announce(replace(first, ranks=merged, step=min(first.step, repeat.step)))
        elif repeat.rank == first.rank:
            self.by_id[first.id] = counted = replace(first, count=first.count + repeat.count)
            # Announcing only doublings keeps a fault on every step from flooding the views.
            if counted.count >= 2 * self._announced_counts[first.id]:
                self._announce(counted)

    def withdraw(self, rule: str, key: Hashable, rank: int) -> None:
        for (known, _), index in self._ids.get(rule, {}).items():
            finding = self.by_id[index]
            if known == key and not finding.withdrawn:
                ranks = [r for r in finding.ranks if r != rank]
                self._announce(replace(finding, ranks=ranks, withdrawn=not ranks))

    def has(self, rule: str) -> bool:
        return any(finding.rule == rule and not finding.withdrawn for finding in self.by_id)

    def announce_counts(self) -> None:
        for finding in self.by_id:
            if finding.count != self._announced_counts[finding.id]:
                self._announce(finding)

    def _announce(self, finding: Finding) -> None:
        self.by_id[finding.id] = finding
        self._announced_counts[finding.id] = finding.count
        self.news.append(finding)

    def _without_ignored(self, finding: Finding) -> Finding | None:
        ignores = [ignore for ignore in self._ignores if ignore.rule == finding.rule]
        if not ignores:
            return finding
        parts = PurePath(finding.file or "").parts
        tails = [str(PurePath(*parts[start:])) for start in range(len(parts))]
        if any(i.glob == "*" or any(map(i.matches, tails)) for i in ignores):
            return None
        left = [s for s in finding.subjects if not any(i.matches(s) for i in ignores)]
        return None if finding.subjects and not left else replace(finding, subjects=left)


class Judge:
    def __init__(
        self, ignores: Sequence[Ignore] = (), rules: Sequence[type[Rule]] | None = None
    ) -> None:
        self._ledger = Ledger(ignores)
        self._kinds = RULES if rules is None else rules
        self._run: RunStarted | None = None
        self._contexts: dict[int, Context] = {}
        self._readers: dict[int, dict[type[Record], list[Rule]]] = {}
        self._rules: list[Rule] = []
        self._broken: set[str] = set()

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in self._ledger.by_id if not finding.withdrawn]

    def feed(self, record: Record) -> list[Record]:
        """The findings that are new or changed, and an `Unchecked` for a rule that failed.

        Feed `RunEnded` before passing it on: it brings the last findings and the final counts.
        """
        if isinstance(record, RunStarted):
            self._run = record
        elif isinstance(record, RunEnded):
            for rule in self._rules:
                self._apply(rule, record)
            self._ledger.announce_counts()
        else:
            self._observe(record)
        news, self._ledger.news = self._ledger.news, []
        return news

    def _observe(self, record: Record) -> None:
        context = self._contexts.get(record.rank) or self._add_rank(record.rank)
        context.names.observe(record)
        if isinstance(record, TestStarted):
            context.test = record.name
        elif isinstance(record, Hello) and (record.world_size > 1 or record.rank > 0):
            self._ledger.several_ranks = True
        for rule in self._readers[record.rank].get(type(record), ()):
            self._apply(rule, record)

    def _apply(self, rule: Rule, record: Record) -> None:
        if rule.name in self._broken:
            return
        try:
            if isinstance(record, RunEnded):
                rule.finish(record)
            else:
                rule.observe(record)
        except Exception as error:  # our failure must not end the run
            self._broken.add(rule.name)
            text = f"{rule.name}: switched off after an internal error ({error!r})"
            self._ledger.news.append(Unchecked(key=f"rule {rule.name}", text=text))

    def _add_rank(self, rank: int) -> Context:
        context = self._contexts[rank] = Context(rank, self._ledger, self._run)
        shared = {type(rule): rule for rule in self._rules if rule.across_ranks}
        readers = self._readers[rank] = {}
        for kind in self._kinds:
            rule = shared.get(kind)
            if rule is None:
                self._rules.append(rule := kind(context))
            for record_type in kind.reads:
                readers.setdefault(record_type, []).append(rule)
        return context
