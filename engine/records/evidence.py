"""What the loop rules judge. Each is sent only when something unusual happens."""

from typing import Literal

from .base import Place, Record


class ReusedGradient(Record, tag="reused_gradient"):
    """A step was given gradients that an earlier step had already used."""

    step: int
    track: int
    params: list[int]
    cause: Literal["not cleared", "no backward", "another track"]
    other_track: int | None = None
    place: Place | None = None  # of the backward that added to them, or else of the step


class LeftoverNonFinite(Record, tag="leftover_non_finite"):
    """A NaN or Inf has stayed in a track's gradients through several steps, all of them skipped."""

    step: int  # in which it arose
    track: int
    backwards: int  # that have added to it since
    place: Place | None = None  # of the latest of them


class DiscardedGradient(Record, tag="discarded_gradient"):
    """Backwards whose gradients were cleared with no step, and with no weight moved."""

    step: int  # of the first of them
    track: int
    track_step: int
    count: int
    used: int | None  # the backwards that did feed the step; None if no step has come
    params: list[int]
    same_site: bool  # one that fed the step came from the same line
    inspected: bool  # they were clipped, so the script may have chosen to skip them
    may_be_read: bool  # the script's source reads `.grad`
    reaches_inputs: bool
    place: Place | None = None
    cleared_at: Place | None = None
    # The script accumulates by hand, and the step got only this one. `cleared_at` is then its copy.
    kept: Literal["first", "last"] | None = None


class IdleParams(Record, tag="idle_params"):
    """A track's trainable parameters that no backward has reached since its first step, or since
    one in which their modules ran. It holds until the next one."""

    step: int
    track: int
    params: list[int]
    called: list[int]  # those whose modules did run


class ScaledClip(Record, tag="scaled_clip"):
    """Gradients were clipped while GradScaler's scale was still on them."""

    step: int
    track: int
    limit: float
    loss_scale: float
    scale_was_read: bool  # so the limit may allow for it
    norm_before: float  # both free of the scale
    norm_after: float
    place: Place | None = None


class TrainedInEvalMode(Record, tag="trained_in_eval_mode"):
    """A step came from forwards of a model that an evaluation had left in eval mode."""

    step: int
    model: str
    layers: list[str]  # those that behave differently there, as "path (Class)"
    place: Place | None = None  # of the `eval()` call, or else of the backward


class UsedInTrainMode(Record, tag="used_in_train_mode"):
    """A model was evaluated or saved with its schedule-free optimizer in train mode."""

    step: int
    track: int
    optimizer: str
    use: Literal["evaluated", "saved"]
    place: Place | None = None


class LiveGraphs(Record, tag="live_graphs"):
    """The autograd graphs of many past steps are still alive, after a garbage collection."""

    step: int
    first_step: int
    steps: int
    holders: list[str]  # the script's variables that hold them, where found
    place: Place | None = None


class UnusedGraphs(Record, tag="unused_graphs"):
    """Many graphs that one line had built were alive at once, and no backward ran through any."""

    step: int  # of the first of them
    last_step: int
    model: str
    graphs: int  # at least
    holders: list[str]
    is_used: bool = False  # one has been since, so the earlier record is void
    place: Place | None = None


class RewrittenWeights(Record, tag="rewritten_weights"):
    """One of several ranks began a step with other weights than its last step had left."""

    step: int
    track: int
    params: list[int]  # a few, chosen alike on every rank
    left: list[float | None]  # their norms
    found: list[float | None]


class RewrittenGradients(Record, tag="rewritten_gradients"):
    """One of several ranks began a microbatch with other gradients than the last one had left."""

    step: int
    microbatch: int
    params: list[int]  # the first few of them
    norms: list[float]  # as this backward found them, free of the scale
    place: Place | None = None  # of this backward
