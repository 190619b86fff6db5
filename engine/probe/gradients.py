"""Gradient norms, with no second pass over a large gradient that has not changed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .tensors.norms import EXACT_ELEMENTS, Norms, measure_norms, readable, sample
from .tensors.readback import Readback
from .training.catalog import Param

WITNESSES = 256  # elements compared, since a write through `.data` leaves the version as it was


@dataclass(slots=True)
class _Known:
    identity: tuple[int, int, int]
    norm: float | None = None


class Gradients:
    """Only on the CPU, where a pass over the weights' worth of memory is a real share of a step."""

    def __init__(self, readback: Readback) -> None:
        self._readback = readback
        self._known: dict[int, _Known] = {}

    def measure(
        self,
        params: Sequence[Param],
        grads: Sequence[Tensor | None],
        done: Callable[[Norms], None],
        remember: bool = False,
    ) -> None:
        large = [
            (index, grad)
            for index, grad in enumerate(grads)
            if type(grad) is Tensor and grad.numel() > EXACT_ELEMENTS and readable(grad) is grad
        ]
        if not large:
            measure_norms(self._readback, grads, done)
            return
        tensors = list(grads)
        reused: dict[int, float | None] = {}
        fresh: dict[int, _Known] = {}
        for index, tensor in large:
            if not self._readback.is_immediate(tensor):
                continue
            identity, known = _identity(tensor), self._known.get(params[index].id)
            if remember:
                fresh[index] = _Known(identity)
            elif known and known.identity == identity:
                reused[index], tensors[index] = known.norm, None
        if remember:
            self._known = {params[index].id: known for index, known in fresh.items()}

        def arrived(norms: Norms) -> None:
            for index, norm in reused.items():
                norms[index] = norm
            for index, known in fresh.items():
                known.norm = norms[index]
            done(norms)

        measure_norms(self._readback, tensors, arrived)


def _identity(grad: Tensor) -> tuple[int, int, int]:
    """A hash of the witnesses, not a copy: small blocks that outlive `zero_grad` would keep the
    allocator from joining the freed gradients, and the heap would grow by one at a time."""
    witnesses = sample(grad, WITNESSES).resolve_conj().clone().view(torch.uint8)
    return id(grad), grad._version, hash(witnesses.numpy().tobytes())
