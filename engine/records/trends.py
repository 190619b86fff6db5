"""What the rules on trends judge, and what they suspect while a run goes on."""

from collections.abc import Hashable

from .base import Record
from .run import Finding


class Suspicion(Record, frozen=True, kw_only=True, tag="suspicion"):
    """A trend that may yet end. It pauses, notifies and fails nothing. A later one with the same
    `finding.id` replaces it, and is `finding.withdrawn` once the trend has ended or been found."""

    finding: Finding  # as it will be reported, if it still holds at the end

    def identity(self) -> Hashable:
        return self.finding.id
