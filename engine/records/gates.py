"""What became of `--fail-when` and `--expect`."""

from collections.abc import Hashable
from typing import Literal

from .base import Record

Kind = Literal["fail-when", "expect"]
# "skipped": another verdict stands for it. "unknown": we have not seen enough of the run.
Status = Literal["passed", "failed", "skipped", "unknown"]


class GateResult(Record, tag="gate"):
    """One for each gate, just before the run's end."""

    PUBLIC = True

    kind: Kind
    condition: str
    status: Status
    message: str
    step: int | None = None  # with `rank`, where it was decided
    values: dict[str, float | None] = {}

    @property
    def name(self) -> str:
        return f"{self.kind} '{self.condition}'"

    @property
    def verdict(self) -> str:
        return self.status if self.status in ("passed", "failed") else "not judged"

    @property
    def line(self) -> str:
        return f"gate {self.verdict}: {self.name}: {self.message}"

    def identity(self) -> Hashable:
        return self.kind, self.condition
