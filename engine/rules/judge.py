"""Runs the rules over a run's records."""

from collections.abc import Sequence

from ..records.base import Record
from ..records.loop import Backward, Step, TestStarted
from ..records.run import Finding, Hello, RunEnded, RunStarted
from . import RULES
from .base import Context, Rule
from .ledger import Ignore, Ledger


class Judge:
    def __init__(
        self,
        ignores: Sequence[Ignore] = (),
        rules: Sequence[type[Rule]] | None = None,
        only_compares: bool = False,
    ) -> None:
        """`only_compares`: each rank's own records have been judged already."""
        self._only_compares = only_compares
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
        """The findings and suspicions that are new or changed, and what goes unchecked.

        Feed `RunEnded` before passing it on: it brings the last findings and the final counts.
        """
        if isinstance(record, RunStarted):
            self._run = record
        elif isinstance(record, RunEnded):
            for rule in self._rules:
                self._apply(rule, record)
            self._ledger.close()
        else:
            self._observe(record)
        return self._ledger.take_news()

    def _observe(self, record: Record) -> None:
        context = self._contexts.get(record.rank) or self._add_rank(record.rank)
        context.names.observe(record)
        if isinstance(record, Backward | Step):
            self._ledger.reach_step(record.rank, record.step)
        elif isinstance(record, TestStarted):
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
            self._ledger.unchecked(f"rule {rule.name}", text)

    def _add_rank(self, rank: int) -> Context:
        context = self._contexts[rank] = Context(rank, self._ledger, self._run)
        shared = {type(rule): rule for rule in self._rules if rule.across_ranks}
        readers = self._readers[rank] = {}
        for kind in self._kinds:
            rule = shared.get(kind)
            if rule is None:
                self._rules.append(rule := kind(context))
            for record_type in kind.compares if self._only_compares else kind.reads:
                readers.setdefault(record_type, []).append(rule)
        return context
