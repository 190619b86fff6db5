"""What a loss was given. Each is sent for a call site's first steps, and rarely after that."""

from typing import Literal

from .base import Part, Place, Record

Wanted = Literal["logits", "binary logits", "log-probabilities"]


class InputValues(Part):
    """Of the first rows of a loss's input."""

    count: int
    low: float
    high: float
    sums: tuple[float, float]  # the least and the largest of the rows' sums over the classes
    exp_sums: tuple[float, float]  # the same after `exp`


class LossInput(Record, tag="loss_input"):
    """A loss got something that may not be what it wants."""

    step: int
    function: str
    wants: Wanted
    place: Place | None = None
    # The op that computed the input. There is none under `no_grad` and after compiled code.
    source: Literal["softmax", "sigmoid", "log_softmax", "layer", ""] = ""
    source_place: Place | None = None
    source_module: str | None = None
    source_dim: int | None = None
    source_shape: list[int] = []
    values: InputValues | None = None


class LossShapes(Record, tag="loss_shapes"):
    """A prediction was broadcast against its target, and the errors were then simply added up."""

    step: int
    function: str  # "" for a loss written by hand, whose target's shape is lost
    prediction: list[int]
    result: list[int]
    target: list[int] | None = None
    has_graph: bool = True
    place: Place | None = None


class ClassRun(Record, tag="class_run"):
    """Steps in a row on which all of a head's labels were one class. It is sent as it grows."""

    step: int  # the first of them
    steps: int
    labels: int
    label: int
    head: str  # the name of the last layer's weight
    head_id: int
    loads: int = 0  # how often weights had been loaded before it began
    is_whole_run: bool = False  # the script has ended, and the head had no other step
    world_size: int = 1
    place: Place | None = None


class TokenLabels(Record, tag="token_labels"):
    """How one batch's labels relate to its token ids. Only labels that have a weight count."""

    step: int
    classes: int
    # For the tokens 0, 1 and 2 places on: the labels that equal that token, where it differs from
    # its neighbour, and those that do not equal it.
    equal: list[int] = []
    unequal: list[int] = []
    labels: int = 0
    place: Place | None = None
    is_evaluation: bool = False
    padding: int = 0  # labels that go from padding to padding
    end_token: int | None = None
    ends_scored: int = 0
    ends_left_out: int = 0  # they follow a scored token and are attended to, yet are no label
    is_causal: bool = False  # no token is shifted, and none seen early but as `visible` says
    # Of the labels whose token is in the input: those for which attention was read, and those
    # whose position attends to that token.
    examined: int = 0
    visible: int = 0
    attention_place: Place | None = None
    attention_module: str | None = None


class Microbatch(Part):
    rows: int
    labels: int
    total_weight: float  # of its labels in the gradient
    largest_weight: float


class Microbatches(Record, tag="microbatches"):
    """The backwards of one step that came from one loss."""

    step: int
    parts: list[Microbatch]
    place: Place | None = None
