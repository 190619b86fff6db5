"""What the script itself says of its training."""

from collections.abc import Hashable

from .base import Record

MAX_LOGGED_NAMES = 256  # for a rank: each is a chart


class PlannedSteps(Record, tag="progress"):
    """How long a trainer, scheduler or progress bar expects the run to be."""

    PUBLIC = True

    total_steps: int | None  # as `script_step` counts, if there is one; None takes a plan back
    source: str  # "trainer", "lightning", "tqdm" or "scheduler"
    script_step: int | None = None  # where the trainer counts from elsewhere, as on a resume
    step: int = 0  # before which the trainer had done `script_step` steps

    def identity(self) -> Hashable:
        return self.rank, self.source


class AwaitedNames(Record, tag="awaited_names"):
    """The names in the break condition that the script has not logged so far."""

    names: list[str]

    def identity(self) -> Hashable:
        return self.rank
