"""What the layers give out, and the activations behind which a weight gets no gradient."""

from .base import Part, Place, Record, Snapshot

MAX_LAYER_CALLS = 4_000  # measured in one step
MAX_PRINTS = 2_000  # of one step
# A gradient with a smaller norm is as good as none: it is a hundredth of Adam's `eps`.
NIL_GRADIENT = 1e-10
_ROW_BYTES = 250


class Layers(Snapshot, tag="layers"):
    """Of one microbatch. The lists line up with `names`, which are in forward order."""

    PUBLIC = True

    step: int
    names: list[str]  # a function is named after the layer before it, as in "fc1.relu()"
    rms: list[float]
    abs_max: list[float]
    zero_share: list[float]
    saturated_share: list[float | None]  # None for what cannot saturate
    grad_rms: list[float | None]  # free of any loss scale; None where no gradient was seen
    truncated: bool = False  # the calls after the first `MAX_LAYER_CALLS` are left out

    def size_bytes(self) -> int:
        return _ROW_BYTES * len(self.names)


class LayerPrints(Record, tag="layer_prints"):
    """Fingerprints of one microbatch's outputs in forward order, to compare two runs by. Unlike in
    `Layers`, they are not rounded, and each call of a layer has its own."""

    step: int
    names: list[str]  # "" stands for data that a model was given
    norms: list[float]
    patterns: list[float | None]  # as in `StartingWeight`
    truncated: bool = False


class FlatActivation(Part):
    """All of its outputs are zero, or all are saturated."""

    name: str  # as in `Layers`
    op: str
    is_saturated: bool
    param: int  # the weight of the layer before it
    input_max: float | None = None  # the greatest magnitude that this layer was given
    # Whether the loss would fall if some output left the flat part. None if no gradient came.
    is_pulled: bool | None = None
    is_hidden: bool = False  # it feeds another layer
    place: Place | None = None


class StalledWeights(Record, tag="stalled_weights"):
    """These weights have been getting no gradient, so the activations after them were looked at."""

    step: int
    params: list[int]
    flat: list[FlatActivation] = []  # in forward order
