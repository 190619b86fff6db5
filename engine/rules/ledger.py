"""Keeps the findings of a run: one for each cause."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import NamedTuple

from ..records.base import Record
from ..records.run import Finding, Unchecked
from .superseding import Cause, Scope, is_near
from .suspicions import Suspicions, Trend

MAX_FINDINGS_A_RULE = 200  # further causes add to the count of the rule's last finding
LATE_CAUSE_STEPS = 32  # a rule may need this long to be sure of a cause whose symptom shows at once


@dataclass(frozen=True)
class Ignore:
    """`RULE[:GLOB]`. The glob is tried on each subject, and on the finding's file."""

    rule: str
    glob: str = "*"

    def matches(self, text: str) -> bool:
        return text == self.glob or fnmatchcase(text, self.glob)  # names may hold brackets


class _Symptom(NamedTuple):
    """A finding that a cause may yet hide."""

    key: Hashable
    finding: Finding
    scope: Scope
    reported_at: int  # the step


class Ledger:
    """One finding for each cause, with repeats counted and ranks merged."""

    def __init__(self, ignores: Sequence[Ignore]) -> None:
        self.several_ranks = False
        self.by_id: list[Finding] = []
        self._news: list[Record] = []
        self._suspicions = Suspicions(self._explanation)
        self._ignores = ignores
        self._ids: dict[str, dict[tuple[Hashable, str | None], int]] = {}
        self._announced_counts: list[int] = []
        self._causes: dict[str, dict[tuple[int, int], Cause]] = {}  # by rule, then by id and rank
        self._steps: dict[int, int] = {}  # the latest of each rank
        self._fresh: list[_Symptom] = []
        self._hidden: set[int] = set()  # the ids of those withdrawn because a cause explains them
        self._unchecked: set[str] = set()  # the keys that have been shown
        self._held: dict[str, set[int]] = {}  # by rule: the ids of the warnings held back
        self._error_ranks: dict[int, set[int]] = {}  # by id: the ranks on which it is an error

    def take_news(self) -> list[Record]:
        news, self._news = self._news, []
        return [*self._suspicions.news(self.several_ranks), *news]

    def reach_step(self, rank: int, step: int) -> None:
        if step > self._steps.get(rank, 0):
            self._steps[rank] = step
            self._fresh = [s for s in self._fresh if step - s.reported_at <= LATE_CAUSE_STEPS]

    def add(self, key: Hashable, finding: Finding, scope: Scope) -> None:
        kept = self._without_ignored(finding)
        if kept is None or self._is_superseded(kept, scope):
            return
        known = len(self.by_id)
        index = self._enter(key, kept)
        causes = self._causes.setdefault(kept.rule, {})
        causes.setdefault((index, kept.rank), Cause()).extend(scope.explains)
        self._hide_symptoms(kept)
        if index == known and scope.superseded_by:
            reported_at = max(self._steps.get(kept.rank, 0), kept.step)
            self._fresh.append(_Symptom(key, self.by_id[index], scope, reported_at))

    def suspect(self, key: Hashable, finding: Finding, scope: Scope) -> None:
        if kept := self._without_ignored(finding):
            self._suspicions.hold(Trend(key, kept, scope, self._steps.get(kept.rank, 0)))
        else:
            self.acquit(finding.rule, key, finding.rank, finding.test)

    def acquit(self, rule: str, key: Hashable, rank: int, test: str | None) -> None:
        self._suspicions.drop(rule, key, test, rank)

    def close(self) -> None:
        """The run has ended: the suspicions that still hold become findings."""
        trends = list(self._suspicions.with_causes())
        self._suspicions.clear()
        for trend, cause in sorted(trends, key=lambda pair: pair[0].finding.step):
            if cause is None:
                self._enter(trend.key, trend.finding)
            else:
                self._note_hidden(trend.finding, cause, f"{cause.rule} {cause.test}")
        for finding in self.by_id:
            if finding.count != self._announced_counts[finding.id]:
                self._announce(finding)

    def _hide_symptoms(self, cause: Finding) -> None:
        """Those seen before their cause: in this very step, or since the cause began."""
        for symptom in [s for s in self._fresh if cause.rule in s.scope.superseded_by]:
            key, finding, scope, reported_at = symptom
            is_timely = reported_at >= self._steps.get(cause.rank, 0) or finding.step >= cause.step
            if is_timely and self._is_superseded(finding, scope):
                self._fresh.remove(symptom)
                self._hidden.add(finding.id)
                self.withdraw(finding.rule, key, finding.rank)

    def _is_superseded(self, finding: Finding, scope: Scope) -> bool:
        now = self._steps.get(finding.rank, 0)
        for first, cause in self._possible_causes(finding, scope):
            if cause.explains(finding, scope.concerns, now):
                self._note_hidden(finding, first, str(first.id))
                return True
        return False

    def _explanation(self, trend: Trend) -> Finding | None:
        for first, cause in self._possible_causes(trend.finding, trend.scope):
            if cause.explains_trend(first, trend.scope.concerns, trend.seen_at):
                return first
        return None

    def _possible_causes(self, finding: Finding, scope: Scope) -> Iterator[tuple[Finding, Cause]]:
        for rule in scope.superseded_by:
            for (index, rank), cause in self._causes.get(rule, {}).items():
                first = self.by_id[index]
                if not first.withdrawn and is_near(first, rank, finding, scope.concerns):
                    yield first, cause

    def _note_hidden(self, finding: Finding, cause: Finding, cause_key: str) -> None:
        self.unchecked(
            f"superseded {finding.rule} {cause_key}",
            f"{finding.rule} from step {finding.step}: {cause.rule} at step {cause.step} "
            "would explain it, so mend that first",
        )

    def unchecked(self, key: str, text: str) -> None:
        if key not in self._unchecked:
            self._unchecked.add(key)
            self._news.append(Unchecked(key=key, text=text))

    def _enter(self, cause: Hashable, kept: Finding) -> int:
        """Returns the id of the finding that it has become, or been counted in."""
        ids = self._ids.setdefault(kept.rule, {})
        key = (cause, kept.test)
        if key not in ids and len(ids) >= MAX_FINDINGS_A_RULE:
            key = next(reversed(ids))
            if kept.severity == "error":
                self.by_id[ids[key]] = replace(self.by_id[ids[key]], severity="error")
        ranks = kept.ranks or ([kept.rank] if self.several_ranks else [])
        if kept.severity == "error":
            self._error_ranks.setdefault(ids.get(key, len(self.by_id)), set()).add(kept.rank)
        if key not in ids:
            ids[key] = len(self.by_id)
            self.by_id.append(kept)
            self._announced_counts.append(0)
            if kept.rule in self._held:
                self._held[kept.rule].add(ids[key])
        elif not (first := self.by_id[ids[key]]).withdrawn:
            self._repeat(first, kept, ranks)
            return first.id
        elif first.id not in self._hidden:
            kept = _recurrence(first, kept)
        self._hidden.discard(ids[key])
        self._announce(replace(kept, id=ids[key], ranks=ranks, count=kept.count or 1))
        return ids[key]

    def _repeat(self, first: Finding, repeat: Finding, ranks: list[int]) -> None:
        if (first.severity, repeat.severity) == ("warning", "error"):
            worse = replace(first, severity="error", message=repeat.message)
            self._announce(first := replace(worse, evidence=repeat.evidence))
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

    def hold_back(self, rule: str) -> None:
        self._held.setdefault(rule, set())

    def release(self, rule: str) -> None:
        for index in sorted(self._held.pop(rule, ())):
            if self.by_id[index].severity == "warning":
                self._announce(self.by_id[index])

    def soften(self, rule: str, key: Hashable, rank: int, test: str | None, why: str) -> None:
        index = self._ids.get(rule, {}).get((key, test))
        if index is not None and rank in (ranks := self._error_ranks.get(index, set())):
            ranks.remove(rank)
            if not ranks:
                finding = self.by_id[index]
                evidence = [*finding.evidence, why]
                self._announce(replace(finding, severity="warning", evidence=evidence))

    def advise(self, rule: str, key: Hashable, rank: int, test: str | None, remedy: str) -> None:
        index = self._ids.get(rule, {}).get((key, test))
        if index is not None and (old := self.by_id[index]).rank == rank and old.remedy != remedy:
            self._announce(replace(old, remedy=remedy))

    def has(self, rule: str) -> bool:
        return any(finding.rule == rule and not finding.withdrawn for finding in self.by_id)

    def _announce(self, finding: Finding) -> None:
        self.by_id[finding.id] = finding
        self._suspicions.stale = True  # it may explain one, or have ceased to
        if finding.severity == "error" or finding.id not in self._held.get(finding.rule, ()):
            self._announced_counts[finding.id] = finding.count
            self._news.append(finding)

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


def _recurrence(first: Finding, again: Finding) -> Finding:
    """A fault that clears and comes back, as once an epoch, dates from its first time."""
    if (first.subjects, first.remedy) != (again.subjects, again.remedy) or first.step >= again.step:
        return again
    note = f"it comes and goes: first from step {first.step}, and now from step {again.step}"
    count = first.count + (again.count or 1)
    return replace(again, step=first.step, count=count, evidence=[*again.evidence, note])
