"""What the rules on trends judge, and what they suspect while a run goes on."""

from collections.abc import Hashable

from .base import Metric, Part, Place, Record, StepRecord
from .run import Finding


class Suspicion(Record, tag="suspicion"):
    """A trend that may yet end. It pauses, notifies and fails nothing. A later one with the same
    `finding.id` replaces it, and is `finding.withdrawn` once the trend has ended or been found."""

    finding: Finding  # as it will be reported, if it still holds at the end

    def identity(self) -> Hashable:
        return self.finding.id


class LossTerm(Part):
    """What the calls of one loss function on one line added up to."""

    function: str
    place: Place | None
    loss: float
    constant: float  # what the best constant prediction gets on the same targets
    floor: float = 0.0  # the entropy of soft targets, which has been taken off both
    is_rough: bool = False  # too few targets have been seen, so a better constant may exist


class LossSample(Record, tag="loss_sample"):
    """One backward's loss beside a constant prediction's. Only some steps are sampled."""

    step: int
    tracks: list[int]  # those that it reached, and those of frozen models that it ran through
    terms: list[LossTerm] = []  # those whose targets can be read, and vary
    is_whole: bool = False  # the loss is a weighted sum of these terms, and of nothing else
    maximizes: bool = False  # an optimizer is told to climb it
    place: Place | None = None  # of the backward


class HostMemory(StepRecord, tag="host_memory"):
    """The process's own memory, without mapped files and what it shares."""

    PUBLIC = True
    METRICS = (Metric("resident_bytes", "host memory", "bytes"),)

    step: int
    resident_bytes: int
    reserved_bytes: int  # asked of the system, whether written to yet or not


class GrowingContainer(Part):
    name: str
    kind: str  # such as "list" or "cache"
    items: int
    items_a_step: float
    max_items: int | None = None
    # What its newest item holds. Both are 0 for a cache, whose items cannot be seen.
    item_host_bytes: int = 0
    item_device_bytes: int = 0
    place: Place | None = None  # a line that adds to it


class MemoryCensus(Record, tag="memory_census"):
    """The script's containers that have grown since the last census, and what memory there is."""

    step: int
    growing: list[GrowingContainer] = []
    host_limit_bytes: int | None = None  # the most that the process could hold
    device_limit_bytes: int | None = None
