"""What an oracle is given, what it returns, and the pieces that several rules share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch

from .arrays import sum_of_products
from .lines import Vocabulary
from .rounding import FLOAT32, Rounded, lift

WEIGHT = "weight"
GRAD = "grad"

# A decay rate in [0.5, 1) is this far off once cast to float32, as fused and compiled kernels do.
# That matters: 1 - 0.999 is then wrong in its fifth digit.
RATE_ERROR = FLOAT32.eps / 4

Outputs = dict[str, Any]  # `WEIGHT` and state keys; a `Rounded` array, or a plain number


class Form(Enum):
    """A departure from PyTorch's way of writing a rule: a published variant, or a slip."""

    FLOAT32_SCALARS = auto()  # as in a compiled or capturable step
    COUNT_FROM_ONE = auto()  # the stored count is that of the next step
    VECTORS_NOT_DECAYED = auto()
    DECOUPLED_DECAY = auto()
    EPS_BEFORE_CORRECTION = auto()
    EPS_INSIDE_ROOT = auto()
    BUFFER_FROM_ZERO = auto()
    BUFFER_IS_AVERAGE = auto()
    BUFFER_HOLDS_STEP = auto()
    BUFFER_HOLDS_DESCENT = auto()
    FIRST_UNCORRECTED = auto()
    SECOND_UNCORRECTED = auto()
    CORRECTION_AHEAD = auto()
    CORRECTION_BEHIND = auto()
    CORRECTION_STUCK = auto()


@dataclass(frozen=True)
class Inputs:
    """Sampled elements just before a step, from tensors that share their settings and counts."""

    weight: Rounded
    grad: Rounded
    state: Mapping[str, Any]  # `Rounded` arrays and plain numbers; empty before the first step
    settings: Mapping[str, Any]
    forms: frozenset[Form] = frozenset()
    is_matrix: bool = True
    terms: Any = None  # of a sparse gradient: how many of its entries fall on each element
    tensor_betas: bool = False  # PyTorch casts those to the weight's dtype

    def __getitem__(self, setting: str) -> Any:
        return self.settings[setting]

    def moment(self, key: str, initial: float = 0.0) -> Rounded:
        if key in self.state:
            if isinstance(stored := self.state[key], Rounded):
                return stored
            if stored != 0:  # a plain 0 is how a textbook starts a moment
                raise TypeError(f"the state {key} is not element-wise")
            initial = 0.0
        start = torch.full_like(self.weight.value, initial)
        precision = self.weight.precision
        error = precision.eps * abs(initial) + precision.smallest if initial else 0.0
        return Rounded(start, error, precision)

    @property
    def count(self) -> float:
        """Of this step, from 1."""
        if Form.COUNT_FROM_ONE in self.forms:
            return max(self.state.get("step", 1.0), 1.0)
        return self.state.get("step", 0.0) + 1

    @property
    def stored_count(self) -> float:
        return self.count + (Form.COUNT_FROM_ONE in self.forms)

    def counted(self, ahead: int) -> "Inputs":
        """As if that many more steps had been counted."""
        return replace(self, state={**self.state, "step": self.stored_count - 1 + ahead})

    @property
    def decay(self) -> float:
        if Form.VECTORS_NOT_DECAYED in self.forms and not self.is_matrix:
            return 0.0
        return self.settings.get("weight_decay", 0.0)

    @property
    def decoupled(self) -> bool:
        return bool(self.settings.get("decoupled_weight_decay")) or (
            Form.DECOUPLED_DECAY in self.forms
        )

    def decayed(self) -> tuple[Rounded, Rounded]:
        """The weight and the gradient to descend along, one of them with the decay in it."""
        grad = -self.grad if self.settings.get("maximize") else self.grad
        if not self.decay:
            return self.weight, grad
        if self.decoupled:
            return self.weight * (1 - self["lr"] * self.decay), grad
        return self.weight, grad + self.decay * self.weight

    def average(self, old: Rounded, new: Rounded, rate: float) -> Rounded:
        """rate * old + (1 - rate) * new, whether a kernel writes it so or as a lerp."""
        precision = self.weight.precision
        rate_error = precision.eps / 4 if self.tensor_betas else RATE_ERROR
        error = sum_of_products(
            2 * precision.smallest,
            (old.size, 2 * precision.eps + rate_error),
            (new.size, 2 * precision.eps * abs(1 - rate) + rate_error),
            (old.error, abs(rate)),
            (new.error, abs(1 - rate)),
        )
        return Rounded(rate * old.value + (1 - rate) * new.value, error, precision)

    def correction(self, rate: float, skipped_by: Form) -> Rounded:
        """1 - rate^t, the share of a moving average that is no longer its zero start."""
        if skipped_by in self.forms:
            return lift(1.0)
        count = self.count + (Form.CORRECTION_AHEAD in self.forms)
        if Form.CORRECTION_BEHIND in self.forms:
            count = max(count - 1, 1)
        if Form.CORRECTION_STUCK in self.forms:
            count = 1
        return bias_correction(rate, count)

    def root(self, square: Rounded) -> Rounded:
        if Form.EPS_INSIDE_ROOT in self.forms:
            return (square + self["eps"]) ** 0.5
        return square**0.5 + self["eps"]


def bias_correction(rate: float, count: float) -> Rounded:
    left = rate**count
    return Rounded(1.0 - left, RATE_ERROR * (count * left + 2))


def scaled_ratio(size: Any, top: Rounded, bottom: Rounded) -> Rounded:
    """size * top / bottom. Some kernels divide `bottom` by `size` first, which can overflow."""
    return (top * size / bottom).widened(top.size / top.precision.largest)


@dataclass(frozen=True)
class Written:
    """A rule in the ways that people write it, so that a slip in any line can be recognised.

    The lines make `w` from `w_old`, `grad`, `lr`, `weight_decay`, the old state and `settings`.
    """

    spellings: Callable[[Inputs], list[tuple[str, ...]]]  # always as many, in the same order
    settings: Callable[[Inputs], dict[str, float]]
    vocabulary: Vocabulary


def with_decay(step: Inputs, *lines: str) -> tuple[str, ...]:
    """Around lines that make `update` from `g`."""
    if step.decoupled:
        return "g = grad", *lines, "w = w_old * (1 - lr * weight_decay) - update"
    return "g = grad + weight_decay * w_old", *lines, "w = w_old - update"


@dataclass(frozen=True, eq=False)
class Oracle:
    name: str  # of the algorithm; the user's own classes are matched against it
    rule: Callable[[Inputs], Outputs]
    installed: tuple[str, ...]  # qualified names of the classes that it was tested against
    required: tuple[str, ...]  # settings
    optional: Mapping[str, Any] = field(default_factory=dict)  # with the value that turns each off
    state: tuple[str, ...] = ()  # every key that the rule may store
    refused: tuple[str, ...] = ()  # options that make it another rule
    kernels: tuple[Form, ...] = ()  # forms that even an installed class may take
    variants: tuple[Form, ...] = ()  # published forms that the user's own class may follow
    warming_up: Callable[[Inputs], bool] = lambda step: False  # the rule keeps its steps small
    settled: bool = False  # the literature agrees on it, so any other form is a mistake
    written: Written | None = None
