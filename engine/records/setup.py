"""What is being trained, and on what."""

from collections.abc import Hashable

from .base import Part, Record, Snapshot

PART_BYTES = 300  # one of those below, as objects in memory


class ModuleWeights(Part):
    """Modules whose weights are all of one dtype, and all trainable or all frozen."""

    name: str  # it may stand for many, as "layers.0-11.{q_proj,v_proj}.lora_A" does
    weights: int
    trainable: bool
    dtype: str


class BatchTensor(Part):
    """It has no range if it is so small that a range would give its contents away."""

    name: str
    shape: list[int]
    dtype: str
    low: float | None = None
    high: float | None = None


class Setup(Snapshot, tag="setup"):
    """Of one model, at its first step and whenever its weights are frozen, thawed or cast."""

    PUBLIC = True

    step: int
    model: str  # as in `ParamInfo`
    trainable: int  # weights
    frozen: int
    is_shard: bool = False  # the counts are of this rank's part of the model
    modules: list[ModuleWeights] = []
    # These two are of the first batch that the model was trained on.
    batch: list[BatchTensor] = []
    ignored_label_share: float | None = None  # None if its loss has no `ignore_index`

    def identity(self) -> Hashable:
        return self.rank, self.model

    def size_bytes(self) -> int:
        return PART_BYTES * (len(self.modules) + len(self.batch))


class Setting(Part):
    name: str
    value: str


class Environment(Record, tag="environment"):
    """The versions and torch's own settings, at a process's first backward."""

    settings: list[Setting]


class OptimizerSettings(Record, tag="optimizer_settings"):
    """They hold for the track's steps from the next one on, and may have held a little earlier."""

    track: int
    settings: list[Setting]


class StartingWeight(Part):
    name: str
    shape: list[int]  # of this rank's part
    norm: float | None
    pattern: float | None = None  # tells apart tensors of one norm: see `tensors/patterns.py`
    is_trained: bool = False  # the model's first backward has reached it
    is_shard: bool = False


class ModelStart(Record, tag="model_start"):
    """One model, at the first backward after its first call."""

    step: int
    model: str
    weights: list[StartingWeight]
    layers: list[Setting] = []  # by path: the class, and then words such as "eps=1e-05"
