"""What a rule is: records in, findings out."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from ..records.base import Place, Record
from ..records.names import Names
from ..records.run import Finding, RunEnded, RunStarted, Severity
from .superseding import ALL, Explained, Params, Scope

LISTED_NAMES = 3  # in a message; `subjects` holds more
MAX_SUBJECTS = 50


class Findings(Protocol):
    def add(self, key: Hashable, finding: Finding, scope: Scope) -> None:
        """`scope` says what may hide the finding, and what it explains in its turn."""

    def withdraw(self, rule: str, key: Hashable, rank: int) -> None: ...

    def suspect(self, key: Hashable, finding: Finding, scope: Scope) -> None: ...

    def acquit(self, rule: str, key: Hashable, rank: int, test: str | None) -> None:
        """Ends a suspicion. One from an earlier pytest test stands: it held when that ended."""

    def hold_back(self, rule: str) -> None:
        """That rule's new warnings count, but are not announced until they are errors, or until
        `release`."""

    def release(self, rule: str) -> None: ...

    def soften(self, rule: str, key: Hashable, rank: int, test: str | None, why: str) -> None:
        """On this rank an error has turned out to be a warning. `why` is a line of evidence."""

    def advise(self, rule: str, key: Hashable, rank: int, test: str | None, remedy: str) -> None:
        """Replaces the remedy of a finding that this rank was the first to report."""

    def unchecked(self, key: str, text: str) -> None:
        """Says what a rule cannot judge. Only the first text with that key is shown."""

    def has(self, rule: str) -> bool:
        """Whether any rank has a finding of that rule."""


@dataclass
class Context:
    """What the rules of one rank share."""

    rank: int
    findings: Findings
    run: RunStarted | None = None
    names: Names = field(default_factory=Names)
    test: str | None = None


class Rule:
    """One instance judges one rank, unless `across_ranks`."""

    name: ClassVar[str]
    summary: ClassVar[str]  # completes "Says that ..."
    severity: ClassVar[Severity] = "warning"
    explanation: ClassVar[str]  # Markdown, for `tui rules NAME` and docs/rules.md
    reads: ClassVar[tuple[type[Record], ...]]
    across_ranks: ClassVar[bool] = False  # one instance sees the records of all ranks
    # Those of `reads` that it judges again, where each rank was recorded by a launcher of its own.
    compares: ClassVar[tuple[type[Record], ...]] = ()
    # The rules that name a cause of what this one sees. Their findings hide what they explain.
    superseded_by: ClassVar[tuple[str, ...]] = ()

    def __init__(self, context: Context) -> None:
        self.context = context
        self.names = context.names

    def observe(self, record: Any) -> None:
        """Take a record of one of the types in `reads`."""
        raise NotImplementedError

    def finish(self, end: RunEnded) -> None:
        """Report what only the end of the run can show."""

    def report(self, key: Hashable, step: int, message: str, **details: Any) -> None:
        """`key` stands for the cause: a repeat adds to the first finding's count, and equal keys
        on several ranks merge. `details` are the keywords of `_finding`."""
        self.context.findings.add(key, *self._finding(step, message, **details))

    def suspect(self, key: Hashable, step: int, message: str, **details: Any) -> None:
        """Says that a trend holds now, and has since `step`. A repeat replaces the wording.

        It is shown as a suspicion until `withdraw`, and becomes a finding if the run ends first.
        A finding or suspicion of a rule in `superseded_by` hides it, whichever came first.
        """
        self.context.findings.suspect(key, *self._finding(step, message, **details))

    def _finding(
        self,
        step: int,
        message: str,
        *,
        place: Place | None = None,
        params: Sequence[int] = (),
        concerns: Params | None = None,
        explains: Explained | None = None,
        **fields: Any,
    ) -> tuple[Finding, Scope]:
        """`fields` are those of `Finding`.

        A finding of a rule in `superseded_by` hides this one if it explains any parameter that this
        one `concerns`. By default that is `params`, and it also `explains` those from now on.
        """
        fields.setdefault("severity", self.severity)
        fields.setdefault("rank", self.context.rank)
        if "subjects" not in fields:
            fields["subjects"] = [self.names.param(p) for p in params[:MAX_SUBJECTS]]
        finding = Finding(
            rule=self.name,
            step=step,
            message=message,
            file=place.file if place else None,
            line=place.line if place else None,
            params=list(params),
            test=self.context.test,
            **fields,
        )
        own = frozenset(params) or ALL
        scope = Scope(
            self.superseded_by, own if concerns is None else concerns, explains or Explained(own)
        )
        return finding, scope

    def withdraw(self, key: Hashable) -> None:
        """Takes back a finding, or ends a suspicion."""
        context = self.context
        context.findings.withdraw(self.name, key, context.rank)
        context.findings.acquit(self.name, key, context.rank, context.test)

    def listed(self, params: Iterable[int]) -> str:
        """Such as "a.weight, a.bias, b.weight and 4 more"."""
        ids = list(params)
        text = ", ".join(self.names.param(p) for p in ids[:LISTED_NAMES])
        return f"{text} and {len(ids) - LISTED_NAMES} more" if len(ids) > LISTED_NAMES else text
