"""Keeps the trends that hold now, and tells the views which of them no cause explains."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..records.run import Finding
from ..records.trends import Suspicion
from .superseding import Scope, is_near, overlaps

MAX_TRENDS_A_RULE = 200  # on all ranks together; further ones are dropped
REFRESH_STEPS = 50  # newer figures for the same trend reach the views no more often


class Trend(NamedTuple):
    key: Hashable
    finding: Finding
    scope: Scope
    seen_at: int  # the step at which its rule last said that it holds


class Suspicions:
    """`explanation` gives the finding that explains a trend, if there is one."""

    def __init__(self, explanation: Callable[[Trend], Finding | None]) -> None:
        self.stale = False  # the views may be out of date
        self._explanation = explanation
        self._held: dict[str, dict[tuple[Hashable, str | None, int], Trend]] = {}  # by rule
        self._shown: dict[tuple[str, Hashable, str | None], Finding] = {}
        self._next_id = 0

    def hold(self, trend: Trend) -> None:
        finding = trend.finding
        held = self._held.setdefault(finding.rule, {})
        key = trend.key, finding.test, finding.rank
        last = held.get(key)
        if last or len(held) < MAX_TRENDS_A_RULE:
            held[key] = trend
            if not last or last.seen_at // REFRESH_STEPS != trend.seen_at // REFRESH_STEPS:
                self.stale = True

    def drop(self, rule: str, key: Hashable, test: str | None, rank: int) -> None:
        if self._held.get(rule, {}).pop((key, test, rank), None):
            self.stale = True

    def clear(self) -> None:
        self._held.clear()
        self.stale = True

    def with_causes(self) -> Iterator[tuple[Trend, Finding | None]]:
        """Each trend, with the finding or the other trend that explains it."""
        for held in self._held.values():
            for trend in held.values():
                yield trend, self._explanation(trend) or self._deeper_trend(trend)

    def _deeper_trend(self, trend: Trend) -> Finding | None:
        finding, scope = trend.finding, trend.scope
        for rule in scope.superseded_by:
            for other in self._held.get(rule, {}).values():
                cause = other.finding
                # Of two that could each explain the other, the earlier one is the cause.
                is_later = (cause.step, cause.rule) > (finding.step, finding.rule)
                if (
                    is_near(cause, cause.rank, finding, scope.concerns)
                    and overlaps(other.scope.explains.params, scope.concerns)
                    and not (is_later and finding.rule in other.scope.superseded_by)
                ):
                    return cause
        return None

    def news(self, several_ranks: bool) -> list[Suspicion]:
        """What has changed since the last call. Equal keys on several ranks are one suspicion."""
        if not self.stale:
            return []
        self.stale = False
        reports: dict[tuple[str, Hashable, str | None], list[Finding]] = {}
        for (key, finding, _, _), cause in self.with_causes():
            if cause is None:
                reports.setdefault((finding.rule, key, finding.test), []).append(finding)
        before, self._shown = self._shown, {}
        news = [replace(old, withdrawn=True) for name, old in before.items() if name not in reports]
        for name, findings in reports.items():
            old = before.get(name)
            self._shown[name] = shown = replace(
                min(findings, key=lambda finding: finding.step),
                id=old.id if old else self._next_id,
                ranks=sorted(finding.rank for finding in findings) if several_ranks else [],
            )
            self._next_id += old is None
            if shown != old:
                news.append(shown)
        return [Suspicion(finding=finding, rank=finding.rank) for finding in news]
