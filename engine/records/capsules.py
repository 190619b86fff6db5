"""That a step was kept in a capsule, and what came of replaying one. Neither holds its contents."""

from collections.abc import Hashable
from typing import Literal

from .base import StepRecord

CapsuleKind = Literal["full", "batch"]


class Capsule(StepRecord, tag="capsule"):
    """A capsule was written, or was due and could not be. Only a full one can be replayed."""

    step: int
    cause: Literal["error", "spike"]
    kind: CapsuleKind | None = None  # None if nothing was written
    path: str = ""
    size_bytes: int = 0
    why_not: str = ""  # why there is none, or why an error's has only the batch; a clause

    def identity(self) -> Hashable:
        return self.rank, self.step, self.cause


class Replayed(StepRecord, tag="replayed"):
    """The outcome of a replay, sent once. A process that is killed or never trains sends none.

    `match` compares what the two steps computed: each loss, and the outputs behind it, since any
    two NaNs look alike. It is "none" if the step could not be run to its end.
    """

    step: int
    match: Literal["exact", "close", "different", "none"]
    loss: float | None = None  # that of the first backward to differ or go bad, else of the last
    original_loss: float | None = None
    was_bad: bool = False  # the original step had a NaN or Inf in a loss, gradient or weight
    is_bad: bool = False  # and so has the replay
    is_edited: bool = False  # a file of the user's that the step ran has changed since
    is_elsewhere: bool = False  # on another kind of device, or a rank alone: expect only closeness
    why_not: str = ""  # what is known of why it is not exact; a clause

    @property
    def matched(self) -> bool:
        return self.match == "exact"

    @property
    def is_cured(self) -> bool:
        """Without an edit, a bad step that comes out finite was merely not reproduced."""
        return self.was_bad and self.is_edited and not self.is_bad and self.match != "none"

    def identity(self) -> Hashable:
        return self.rank
