"""What the script itself says of its training."""

from collections.abc import Hashable

from .base import Record


class PlannedSteps(Record, frozen=True, kw_only=True, tag="progress"):
    """How long a trainer, scheduler or progress bar expects the run to be."""

    PUBLIC = True

    total_steps: int | None
    source: str  # "scheduler", for one
    script_step: int | None = None  # where the trainer counts from elsewhere, as on a resume

    def identity(self) -> Hashable:
        return self.rank, self.source
