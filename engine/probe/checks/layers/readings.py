"""Reduces one output of a layer, and its gradient, to a few numbers."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...compat import nodes, saved
from ...compat.nodes import Node
from ...graph.ops import names
from ...tensors.patterns import Waves
from ...tensors.pieces import pieces
from ...tensors.readable import floating, local, plain
from ...training.context import Context
from ...training.events import BackwardFacts

ACTIVATIONS = names("""
    relu leaky_relu elu celu gelu silu mish softplus hardswish tanh sigmoid hardtanh hardsigmoid
""")
# At and beyond these outputs the slope is under 4% of its greatest.
_SATURATION = {"tanh": (-0.99, 0.99), "sigmoid": (0.01, 0.99), "hardsigmoid": (0.0, 1.0)}
# Pieces bound the temporaries. On the host they stay in the cache, and a device wants few launches.
HOST_PIECE_ELEMENTS = 1 << 17
DEVICE_PIECE_ELEMENTS = 1 << 22
DEVICE_PIECE_WORK = 2  # there, launches are what a step is short of
# On the host a norm is much quicker in float32, and right unless the squares leave its range.
LEAST_QUICK_NORM = 1e-12

Limits = tuple[float, float]


@dataclass(slots=True, eq=False)
class Reading:
    """The counts of elements are set at once, and the rest as it arrives."""

    elements: int = 0
    norm: float = 0.0
    abs_max: float = 0.0
    zeros: int = 0
    limits: Limits | None = None  # None if it cannot saturate
    saturated: int = 0
    grad_elements: int = 0
    grad_norm: float | None = None
    products: Sequence[float] = ()  # for its pattern, where one is wanted


def dense(value: Any) -> Tensor | None:
    """Its real values, outside the graph. None if it has none that can be read."""
    return floating(plain(local(value)))


def limits_of(op: str, node: Node | None) -> Limits | None:
    if node is not None and nodes.op(node) == "hardtanh":
        settings = saved.settings(node)
        return (settings["min_val"], settings["max_val"]) if settings else None
    return _SATURATION.get(op)


def saved_by(node: Node, *slots: str) -> Tensor | None:
    """The first of these that can be read. A checkpoint has it only while its block runs back."""
    kept = saved.tensors(node)
    for value in map(kept.get, slots):
        tensor = dense(value.recomputed() if isinstance(value, saved.Packed) else value)
        if tensor is not None:
            return tensor
    return None


def greatest(values: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else max(values)


class Reader:
    def __init__(self, context: Context, is_exact: bool) -> None:
        self._context, self._is_exact = context, is_exact
        self.work = 0  # so far, in reads of one tensor on the host

    def output(
        self, reading: Reading, tensor: Tensor, apply: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """With `apply`, the output is that elementwise function of `tensor`."""
        reading.elements = tensor.numel()
        for piece in self._pieces(tensor):
            piece = apply(piece) if apply else piece
            flags = piece.bool() if piece.is_cpu else piece  # floats are slow to count there
            numbers = [self._norm(piece), *torch.aminmax(piece), torch.count_nonzero(flags)]
            if reading.limits:
                low, high = reading.limits
                numbers.append(torch.count_nonzero((piece <= low) | (piece >= high)))
            self._context.read_tensors(
                numbers, functools.partial(_add_piece, reading, piece.numel())
            )

    def pattern(self, reading: Reading, tensor: Tensor, waves: Waves) -> None:
        arrived = functools.partial(setattr, reading, "products")
        self._context.read_numbers(waves.products(tensor), arrived)

    def norm(self, reading: Reading, tensor: Tensor) -> None:
        self._read_norm(_cut(tensor), functools.partial(setattr, reading, "norm"))

    def activation(self, reading: Reading, node: Node) -> None:
        """Of an op in `ACTIVATIONS`. One that saves only its input is worked out again."""
        if (result := saved_by(node, "result")) is not None:
            self.output(reading, result)
        elif (given := saved_by(node, "self")) is not None:
            op = getattr(torch.ops.aten, nodes.op(node))
            self.output(reading, given, functools.partial(op, **saved.settings(node)))

    def gradient(self, reading: Reading, gradient: Tensor, facts: BackwardFacts) -> None:
        def arrived(norm: float) -> None:
            if facts.scale is None:
                reading.grad_norm = norm
            elif math.isfinite(norm):  # a loss scale overflows now and then, by design
                reading.grad_norm = norm / facts.scale

        reading.grad_elements = gradient.numel()
        self._read_norm(self._pieces(gradient), arrived)

    def _read_norm(self, parts: list[Tensor], then: Callable[[float], None]) -> None:
        """One at a time: small results that were kept would stop malloc from reusing the memory of
        each piece's wide copy."""
        norms: list[float] = []
        count = len(parts)  # a callback that waits must not hold the script's tensors

        def arrived(read: list[Tensor]) -> None:
            norms.append(float(read[0]))
            if len(norms) == count:
                then(math.hypot(*norms))

        for part in parts:
            self._context.read_tensors([self._norm(part)], arrived)

    def _pieces(self, tensor: Tensor) -> list[Tensor]:
        cut = _cut(tensor)
        self.work += 1 if tensor.is_cpu else DEVICE_PIECE_WORK * len(cut)
        return cut

    def _norm(self, piece: Tensor) -> Tensor:
        """In float64 the squares neither overflow nor vanish. Apple's devices lack it."""
        if piece.is_cpu and piece.dtype is torch.float32 and not self._is_exact:
            if LEAST_QUICK_NORM < (quick := torch.linalg.vector_norm(piece)).item() < math.inf:
                return quick
        wide = torch.float32 if piece.is_mps else torch.float64
        return torch.linalg.vector_norm(piece, dtype=wide)


def _cut(tensor: Tensor) -> list[Tensor]:
    return list(pieces(tensor, HOST_PIECE_ELEMENTS if tensor.is_cpu else DEVICE_PIECE_ELEMENTS))


def _add_piece(reading: Reading, elements: int, numbers: list[Tensor]) -> None:
    norm, least, most, nonzero, *saturated = map(float, numbers)
    reading.norm = math.hypot(reading.norm, norm)
    reading.abs_max = greatest([reading.abs_max, -least, most])
    reading.zeros += elements - int(nonzero)
    reading.saturated += int(sum(saturated))
