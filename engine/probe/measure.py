"""Norms and weight changes of many tensors at once."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .internals import local_shard
from .readback import Readback, Values

# An exact delta needs a copy of the weight. Larger tensors, and all past the budget, are sampled.
EXACT_ELEMENTS = 1 << 18
EXACT_BUDGET_ELEMENTS = 1 << 22
SAMPLE_ELEMENTS = 4096  # a norm from this many is typically within 2%

Norms = list[float | None]
_PLAIN = (Tensor, torch.nn.Parameter)
_HALF = (torch.float16, torch.bfloat16)
_MEASURABLE = {*_HALF, torch.float32, torch.float64, torch.complex64, torch.complex128}


def readable(tensor: Tensor | None) -> Tensor | None:
    """A dense tensor with the values that this rank holds; None where there are none to read."""
    if tensor is None:
        return None
    if type(tensor) not in _PLAIN:
        shard = local_shard(tensor)
        if shard is not None:
            return readable(shard)
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None
    if tensor.layout is not torch.strided:
        return readable((tensor.coalesce() if tensor.is_sparse else tensor).values())
    return None if tensor.is_meta or tensor.is_nested else tensor


def total(norms: Iterable[float | None]) -> float | None:
    known = [norm for norm in norms if norm is not None]
    if not known:
        return None
    combined = math.hypot(*known)
    return math.nan if combined == math.inf and any(map(math.isnan, known)) else combined


def measure_norms(
    readback: Readback, tensors: Sequence[Tensor | None], done: Callable[[Norms], None]
) -> None:
    """L2 norms of `readable` tensors. A norm is non-finite only if an element is."""
    kinds: dict[tuple[Any, Any], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            kinds.setdefault((tensor.dtype, tensor.device), []).append(index)
    kinds = {kind: indices for kind, indices in kinds.items() if kind[0] in _MEASURABLE}
    vectors = [
        _norm_vector([tensors[i] for i in indices], dtype)  # type: ignore[misc]
        for (dtype, _), indices in kinds.items()
    ]

    def arrived(arrays: list[Values]) -> None:
        norms: Norms = [None] * len(tensors)
        for indices, array in zip(kinds.values(), arrays, strict=True):
            for index, norm in zip(indices, array.tolist(), strict=True):
                norms[index] = norm
        if math.inf in norms:
            norms = [_careful_norm(t) if n == math.inf else n for t, n in zip(tensors, norms)]  # noqa: B905
        done(norms)

    readback.later(vectors, arrived)


def _norm_vector(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    wider = torch.float32 if dtype in _HALF else None
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=wider))


def _careful_norm(tensor: Any) -> float:
    """Squares can overflow where the elements themselves do not."""
    if tensor.dtype is torch.float16:  # whose squares fit the float32 in which they were summed
        return math.inf
    largest = torch.linalg.vector_norm(tensor, math.inf).item()
    if not 0 < largest < math.inf:
        return math.inf
    return min(largest * torch.linalg.vector_norm(tensor / largest).item(), 1.7e308)


def sample(tensor: Tensor, elements: int = SAMPLE_ELEMENTS) -> Tensor:
    """A view of about that many evenly spread elements, the same ones each time."""
    count = tensor.numel()
    if count <= elements:
        return tensor
    span = 1 + sum((size - 1) * gap for size, gap in zip(tensor.shape, tensor.stride()))  # noqa: B905
    stride = count // elements
    while math.gcd(stride, count) != 1:  # or the sample would keep to a few columns
        stride += 1
    if span != count:  # a slice with gaps
        return tensor.reshape(-1)[::stride]
    return tensor.as_strided(((count - 1) // stride + 1,), (stride,))


class Snapshot:
    """Copies of `readable` weights, or of samples of them, from which to measure their change."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        sizes = [weight.numel() for weight in weights]
        limit = EXACT_ELEMENTS
        while (
            limit > SAMPLE_ELEMENTS and sum(n for n in sizes if n <= limit) > EXACT_BUDGET_ELEMENTS
        ):
            limit //= 2
        self.sampled = [index for index, size in enumerate(sizes) if size > limit]
        self._sizes = sizes
        self._copies = [view.clone() for view in self._views(weights)]

    def _views(self, weights: Sequence[Tensor]) -> list[Tensor]:
        views = list(weights)
        for index in self.sampled:
            views[index] = sample(views[index])
        return views

    def fits(self, weights: Sequence[Tensor]) -> bool:
        """False if the weights were resized or moved since."""
        return [weight.numel() for weight in weights] == self._sizes and all(
            view.shape == copy.shape and view.device == copy.device
            for view, copy in zip(self._views(weights), self._copies, strict=True)
        )

    def change(self, index: int) -> Tensor:
        """After `measure`: one weight's change, or that of its sample."""
        return -self._copies[index]

    def measure(
        self,
        readback: Readback,
        weights: Sequence[Tensor],
        done: Callable[[list[float], list[float]], None],
    ) -> None:
        """`done` gets the norms of the changes and of the weights. It works only once."""
        copies = self._copies
        if copies:
            torch._foreach_sub_(copies, self._views(weights))
        factors = {i: math.sqrt(self._sizes[i] / copies[i].numel()) for i in self.sampled}

        def arrived(norms: Any) -> None:
            for index, factor in factors.items():
                norms[index] *= factor
            done(norms[: len(weights)], norms[len(weights) :])

        measure_norms(readback, [*copies, *weights], arrived)
