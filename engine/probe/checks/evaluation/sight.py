"""What was seen inside the calls of one pass. It holds numbers and names only."""

from collections import Counter
from dataclasses import dataclass, field

from ....records.base import Place
from ....records.evaluations import InputScale
from .measures import Moments
from .models import Habit


@dataclass(slots=True, eq=False)
class SeenInputs:
    layer: str
    habit: Habit
    batches: list[InputScale] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class SeenNorm:
    model: str
    layer: str
    habit: Habit
    batches: list[Moments] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class SeenModes:
    """The layers that ran in train mode, and behave differently there."""

    model: str
    place: Place | None
    caller: int  # the id of the outermost module around the first of them
    is_outermost: bool  # that layer is called by itself, as under Lightning
    is_unregistered: bool
    layers: dict[str, str] = field(default_factory=dict)  # their labels, with their kinds
    inputs: set[int] = field(default_factory=set)  # a fingerprint of each of the caller's batches
    has_repeats: bool = False


@dataclass(slots=True, eq=False)
class Sight:
    model: str
    place: Place | None
    occasion: int  # 1 in the first break in which its line evaluates
    is_optimized: bool
    has_training_size: bool = False
    keeps_shape: bool = False  # it turns images into images
    is_partly_closed: bool = False  # layers that would be measured are in compiled code or replicas
    calls: Counter[int] = field(default_factory=Counter)  # by the id of an outermost module
    fruitful: set[int] = field(default_factory=set)  # those in which something was measured
    inputs: SeenInputs | None = None
    norms: dict[int, SeenNorm] = field(default_factory=dict)  # by the id of the layer
    modes: SeenModes | None = None
