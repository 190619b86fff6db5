"""What a rule is: records in, findings out."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from ..records.base import Place, Record
from ..records.names import Names
from ..records.run import Finding, RunEnded, RunStarted, Severity

LISTED_NAMES = 3  # in a message; `subjects` holds more
MAX_SUBJECTS = 50


class Findings(Protocol):
    def add(self, cause: Hashable, finding: Finding) -> None: ...

    def withdraw(self, rule: str, key: Hashable, rank: int) -> None: ...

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
    poisoned: set[int] = field(default_factory=set)  # parameters that a NaN or Inf has reached
    flagged: dict[str, set[int]] = field(default_factory=dict)  # parameters named, by rule


class Rule:
    """One instance judges one rank, unless `across_ranks`."""

    name: ClassVar[str]
    summary: ClassVar[str]  # completes "Says that ..."
    severity: ClassVar[Severity] = "warning"
    explanation: ClassVar[str]  # Markdown, for `tui rules NAME` and docs/rules.md
    reads: ClassVar[tuple[type[Record], ...]]
    across_ranks: ClassVar[bool] = False  # one instance sees the records of all ranks

    def __init__(self, context: Context) -> None:
        self.context = context
        self.names = context.names

    def observe(self, record: Any) -> None:
        """Take a record of one of the types in `reads`."""
        raise NotImplementedError

    def finish(self, end: RunEnded) -> None:
        """Report what only the end of the run can show."""

    def report(
        self,
        key: Hashable,
        step: int,
        message: str,
        *,
        place: Place | None = None,
        params: Sequence[int] = (),
        **fields: Any,
    ) -> None:
        """`key` stands for the cause: a repeat adds to the first finding's count, and equal keys
        on several ranks merge. `fields` are those of `Finding`."""
        self.context.flagged.setdefault(self.name, set()).update(params)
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
        self.context.findings.add(key, finding)

    @property
    def is_poisoned(self) -> bool:
        """After a NaN or Inf, little else about a loop means anything."""
        return bool(self.context.poisoned) or "non-finite" in self.context.flagged

    def withdraw(self, key: Hashable) -> None:
        self.context.findings.withdraw(self.name, key, self.context.rank)

    def listed(self, params: Iterable[int]) -> str:
        """Such as "a.weight, a.bias, b.weight and 4 more"."""
        ids = list(params)
        text = ", ".join(self.names.param(p) for p in ids[:LISTED_NAMES])
        return f"{text} and {len(ids) - LISTED_NAMES} more" if len(ids) > LISTED_NAMES else text
