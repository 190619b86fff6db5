"""What training gave each model's layers, and which trained model a copy stands for."""

import itertools
import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import nn

from ....bounded import BoundedDict
from ....records.evaluations import InputScale
from ...compat import modules
from ...script import naming
from ...script.variables import variable_names
from ...training.context import LoopView

MAX_MODELS = 256
MAX_LAYERS = 1024
RECENT_LOOKS = 6
_FIRST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.RNNCellBase)


def is_measured(layer: nn.Module) -> bool:
    """The scale of its input matters, unlike that of a layer norm's."""
    return isinstance(layer, _FIRST_LAYERS) or modules.is_a(layer, "batch norm")


@dataclass(slots=True, eq=False)
class Habit:
    """What one layer has lately been given in training."""

    layer: weakref.ref[nn.Module]
    id: int
    first_step: int
    # For its first call in a step, its second and so on, as a discriminator has two kinds of input.
    scales: dict[int, deque[InputScale]] = field(default_factory=dict)
    # Of a batch norm in train mode:
    shifts: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_LOOKS))
    momentum: float = 0.0
    rows: int = 0


@dataclass(slots=True, eq=False)
class _Outline:
    module: weakref.ref[nn.Module]
    has_weights: bool
    has_norm: bool
    layers: list[int]  # the ids of those that are measured
    signature: Hashable  # equal for its copies, and for wrappers around them


class Models:
    def __init__(self, loop: LoopView) -> None:
        self._loop = loop
        self._outlines: BoundedDict[int, _Outline] = BoundedDict(MAX_MODELS)
        self._habits: BoundedDict[int, Habit] = BoundedDict(MAX_LAYERS)
        # By signature, and then by a layer's place in the outline.
        self._originals: BoundedDict[Hashable, dict[int, Habit]] = BoundedDict(MAX_MODELS)
        self._ids = itertools.count()

    def has_weights(self, module: nn.Module) -> bool:
        if modules.children(module):
            return self._outline(module).has_weights
        return bool(modules.parameters(module))

    def has_norm(self, module: nn.Module) -> bool:
        return self._outline(module).has_norm

    def label(self, module: nn.Module) -> str:
        known = self._loop.model_of(module)
        name = known.label if known else variable_names([module]).get(id(module))
        return name or naming.class_name(module)

    def path(self, model: nn.Module, layer: nn.Module) -> str:
        known = self._loop.model_of(model)
        whole = known.root() if known else None
        parts = naming.submodules(model if whole is None else whole)
        return next((path for path, part in parts if part is layer), "")

    def trained(self, model: nn.Module, layer: nn.Module) -> Habit:
        """Training is calling that layer within that model."""
        habit = self._own_habit(layer) or Habit(
            weakref.ref(layer), next(self._ids), self._loop.step
        )
        self._habits[id(layer)] = habit
        outline = self._outline(model)
        if id(layer) in outline.layers:
            habits = self._originals.setdefault(outline.signature, {})
            habits[outline.layers.index(id(layer))] = habit
        return habit

    def habit_of(self, model: nn.Module, layer: nn.Module, is_optimized: bool) -> Habit | None:
        """A model that no optimizer holds may be an average or a reload of one that trains."""
        if (own := self._own_habit(layer)) or is_optimized:
            return own
        outline = self._outline(model)
        if id(layer) not in outline.layers:
            return None
        return self._originals.get(outline.signature, {}).get(outline.layers.index(id(layer)))

    def _own_habit(self, layer: nn.Module) -> Habit | None:
        habit = self._habits.get(id(layer))
        return habit if habit and habit.layer() is layer else None

    def _outline(self, module: nn.Module) -> _Outline:
        outline = self._outlines.get(id(module))
        if outline is None or outline.module() is not module:
            parts = [part for _, part in naming.submodules(module)]
            layers = list(filter(is_measured, parts))
            outline = self._outlines[id(module)] = _Outline(
                weakref.ref(module),
                has_weights=any(map(modules.parameters, parts)),
                has_norm=any(modules.is_a(layer, "batch norm") for layer in layers),
                layers=list(map(id, layers)),
                signature=hash(tuple(map(_sizes, layers))),
            )
        return outline


def _sizes(layer: nn.Module) -> Hashable:
    """Its settings, such as `in_features`. The shapes of its weights would change under FSDP."""
    settings = (value for value in vars(layer).values() if type(value) is int)
    return type(layer).__name__, *settings
