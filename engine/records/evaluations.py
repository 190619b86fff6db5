"""Evaluation passes, and what the rules on them judge."""

from .base import Metric, Part, Place, Record, StepRecord

# It is drawn on the chart of `LOSS`.
EVALUATION_LOSS = Metric("evaluation_loss", "", field="loss", named_by="name")
TRAINING_SPLIT = "train"


class EvaluationPass(StepRecord, tag="evaluation_pass"):
    PUBLIC = True
    JSON_TYPE = "evaluation"
    METRICS = (EVALUATION_LOSS,)

    step: int
    batches: int
    loss: float | None  # the mean of torch's loss functions in it
    # Tells the passes of one step apart: the script's own word for the split, `TRAINING_SPLIT` for
    # the training loader, or else a number from "2" on.
    name: str = ""


class EvaluatedInTrainMode(Record, tag="evaluated_in_train_mode"):
    """A pass over new inputs called layers in train mode that behave differently there."""

    step: int
    model: str
    layers: list[str]  # as "path (Class)"
    batches: int
    occasion: int  # 1 the first time that this line evaluates
    has_training_size: bool  # its first batch has as many rows as training's
    has_dropout: bool
    has_norm: bool
    is_unregistered: bool  # `eval()` was called, and cannot reach the layers
    place: Place | None = None


class InputScale(Part):
    """Of a sample of what a model's first layer with weights was given."""

    rows: int
    spread: float  # the median of the standard deviations within each row
    mean: float
    deviation: float


class PassInputs(Part):
    model: str
    layer: str
    layer_id: int  # a copy of a model has the ids of its original
    in_training: list[InputScale]  # each kind of input that the layer has lately had
    pooled: InputScale
    batches: list[InputScale]
    is_evaluation: bool  # or else it may be a preview, a sampler or a rollout
    may_be_dummy: bool  # it is the first from its line, with no loss function and no loader
    place: Place | None = None


class EvaluatedInputs(Record, tag="evaluated_inputs"):
    """The passes between two steps, but for those over training data."""

    step: int
    passes: list[PassInputs]


class NormFit(Part):
    """How a batch norm's running statistics fit its inputs. Each is a median over the channels. A
    shift is the distance from the running mean, in the inputs' own standard deviations."""

    layer: str
    shift: float  # of the pass's batches, pooled
    variance_ratio: float  # theirs over the running one
    training_shift: float  # of single training batches
    training_rows: int
    updates_times_momentum: float
    is_untouched: bool  # the statistics are exactly 0 and 1, although the weight has moved


class EvaluatedNorms(Record, tag="evaluated_norms"):
    """The first batch norms of one model, in one evaluation pass."""

    step: int
    model: str
    norms: list[NormFit]
    place: Place | None = None
