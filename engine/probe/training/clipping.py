"""Works out what a step's gradient norm was before the script clipped it.

A clip by norm tells its factor, which is undone. For any other, such as one by value or one of
DTensors, the norm is the one that the last backward left.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..tensors.norms import total
from ..tensors.readable import PLAIN_CLASSES, scalar
from ..tensors.readback import Readback
from .events import BackwardFacts, StepFacts

EPSILON = 1e-6  # which torch, FSDP and DeepSpeed add to the norm that they divide by

NormBefore = Callable[[StepFacts], float | None]  # call it once the step's norms have arrived


@dataclass(slots=True, eq=False)
class _ByNorm:
    limit: float
    norm: float = 0.0  # once it has arrived

    def store(self, numbers: list[float]) -> None:
        (self.norm,) = numbers

    def undo(self, clipped: float | None) -> float | None:
        if clipped is None or not math.isfinite(self.norm):
            return None if clipped is None else self.norm
        return clipped * max((self.norm + EPSILON) / self.limit, 1.0)


class Clipping:
    def __init__(self, readback: Readback) -> None:
        # Set while a library that clips inside its own step is running: gives a limit and a norm.
        self.ask_library: Callable[[], tuple[Any, Any]] | None = None
        self._readback = readback
        self._backward: BackwardFacts | None = None
        self._start_over()

    def _start_over(self) -> None:
        self._of_tensor: dict[int, _ByNorm] = {}  # by id
        self._of_all: _ByNorm | None = None
        self._unexplained = 0  # clips whose factors are not known
        self._has_stepped = False

    def backward_began(self, backward: BackwardFacts) -> None:
        self._backward = backward
        self._start_over()

    def called(self, limit: Any) -> None:
        """A limit of Inf is how a script asks for the norm alone."""
        if self._has_stepped:
            self._start_over()
        self._unexplained += not (isinstance(limit, float) and limit == math.inf)

    def explain(self, tensors: Sequence[Tensor] | None, limit: Any, norm: Any) -> None:
        """The latest call clips by this norm. With no `tensors`, it clips them all."""
        if not (self._unexplained and (clip := self._read(limit, norm))):
            return
        if tensors is None:
            self._of_all = clip
        else:
            known = len(self._of_tensor)
            self._of_tensor.update(added := dict.fromkeys(map(id, tensors), clip))
            if len(self._of_tensor) < known + len(added):  # some are clipped twice
                return
        self._unexplained -= 1

    def _read(self, limit: Any, norm: Any) -> _ByNorm | None:
        if not (isinstance(limit, int | float) and 0 < limit < math.inf):
            return None
        if isinstance(norm, float):
            return _ByNorm(limit, norm)
        if type(norm) not in PLAIN_CLASSES or (tensor := scalar(norm)) is None:
            return None
        clip = _ByNorm(limit)
        self._readback.numbers([tensor], clip.store)
        return clip

    def before(self, tensors: Sequence[Tensor]) -> NormBefore | None:
        """For a step that is about to move these. None if nothing was clipped."""
        self._has_stepped = True
        if self._unexplained:
            return functools.partial(_as_left_by, self._backward)
        if clip := self._read(*self.ask_library()) if self.ask_library else self._of_all:
            return functools.partial(_undone, [clip] * len(tensors))
        if not self._of_tensor:
            return None
        return functools.partial(_undone, list(map(self._of_tensor.get, map(id, tensors))))


def _undone(clips: list[_ByNorm | None], step: StepFacts) -> float | None:
    if len(set(clips)) == 1:
        return clips[0].undo(step.grad_norm) if clips[0] else None
    pairs = zip(clips, step.grad_norms, strict=True)
    return total(clip.undo(norm) if clip else norm for clip, norm in pairs)


def _as_left_by(backward: BackwardFacts | None, step: StepFacts) -> float | None:
    """None if earlier backwards have reached parameters that this one has not."""
    left = dict(zip(backward.params, backward.grad_norms, strict=False)) if backward else {}
    given = zip(step.active_params, step.grad_norms, strict=True)
    if any(norm and param not in left for param, norm in given):
        return None
    return total(map(left.get, step.active_params))
