"""Compares a gradient with finite differences along a few random directions.

A full Jacobian needs two calls for each element, which real inputs cannot afford. Real inputs also
sit on kinks, and real functions round to float32 inside, so each difference carries its own
uncertainty and only a clear disagreement counts.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ...compat import nodes

Function = Callable[[Sequence[Tensor]], list[Tensor]]
Outcome = Literal["agrees", "differs", "unclear"]

# Steps relative to each element; the larger ones get past rounding inside the function.
STEPS = (1e-6, 1e-4, 1e-3, 1e-2)
STEPS_OVER_ROUNDED_PRODUCTS = (1e-2, 3e-2, 1e-1)
TOLERANCE_FLOAT64 = 1e-4
TOLERANCE_COARSE = 2e-2
# A disagreement must be this many times the uncertainty, and show in this many directions.
MARGIN = 10
NEEDED_DISAGREEMENTS = 2
# Elements moved in each direction; None moves all. A few seldom cross a step of the function.
DIRECTION_SIZES = (None, None, None, 16, 16)
NUDGE = 1e-2  # relative; moves inputs off exact zeros and ties


@dataclass(frozen=True)
class Slope:
    outcome: Outcome
    from_backward: float = math.nan
    from_differences: float = math.nan


@dataclass(frozen=True)
class Arithmetic:
    is_float64: bool  # in the inputs and the outputs
    product_eps: float  # if the factors of its products are rounded, as to TF32; otherwise 0


def _dot(a: Tensor, b: Tensor) -> float:
    product = (a.conj() * b).real.cpu()
    return product.double().sum().item()


class Slopes:
    def __init__(self, function: Function, generator: torch.Generator, arithmetic: Arithmetic):
        self._function = function
        self._generator = generator
        self._product_eps = arithmetic.product_eps
        precise = arithmetic.is_float64 and not self._product_eps
        self._tolerance = TOLERANCE_FLOAT64 if precise else TOLERANCE_COARSE
        self._steps = STEPS_OVER_ROUNDED_PRODUCTS if self._product_eps else STEPS

    def random_like(self, tensor: Tensor) -> Tensor:
        dtype = torch.complex128 if tensor.is_complex() else torch.float64
        drawn = torch.randn(tensor.shape, generator=self._generator, dtype=dtype, device="cpu")
        return drawn.to(tensor.dtype).to(tensor.device)

    def compare(self, point: Sequence[Tensor], index: int, upstream: float | None = None) -> Slope:
        """For one input. The upstream gradient is random, or else `upstream` everywhere."""
        slope = self._compare_at(point, index, upstream)
        if slope.outcome == "unclear":
            nudged = list(point)
            nudged[index] = point[index] + NUDGE * self._direction(point[index], None).abs()
            slope = self._compare_at(nudged, index, upstream)
        return slope

    def _compare_at(self, point: Sequence[Tensor], index: int, upstream: float | None) -> Slope:
        leaves = [tensor.detach().requires_grad_() for tensor in point]
        outputs = self._function(leaves)
        weights = [
            (self.random_like(y) if upstream is None else torch.full_like(y, upstream))
            * y.isfinite()
            for y in outputs
        ]
        base = [y.detach().clone() for y in outputs]
        gradient = gradients(outputs, leaves, [w.clone() for w in weights])[index]
        rounding = _rounding(weights, base)
        if self._product_eps:  # as if each input had been rounded
            sizes = torch.where((gradient * point[index]).isfinite(), gradient * point[index], 0)
            rounding += self._product_eps / 4 * math.sqrt(_dot(sizes, sizes))
        found = []
        for size in DIRECTION_SIZES:
            direction = self._direction(point[index], size)

            def rise(step: float, direction: Tensor = direction) -> float:
                moved = [t + step * direction if i == index else t for i, t in enumerate(point)]
                ends = self._function([tensor.detach().requires_grad_() for tensor in moved])
                changes = (
                    torch.where(y.isfinite(), e.detach() - y, 0)
                    for e, y in zip(ends, base, strict=True)
                )
                return sum(map(_dot, weights, changes))

            terms = torch.where(direction != 0, gradient.conj() * direction, 0)
            found.append(self._judge(terms, rise, rounding))
        differing = [slope for slope in found if slope.outcome == "differs"]
        if len(differing) >= NEEDED_DISAGREEMENTS:
            return differing[0]
        agreeing = sum(slope.outcome == "agrees" for slope in found)
        return Slope("agrees" if agreeing > len(found) // 2 else "unclear")

    def _judge(self, terms: Tensor, rise: Callable[[float], float], rounding: float) -> Slope:
        claimed = _dot(torch.ones_like(terms), terms)
        spread = math.sqrt(_dot(terms, terms))  # the size of the sum, had nothing cancelled
        estimates = []
        for step in self._steps:
            right, left = rise(step) / step, -rise(-step) / step
            central = (rise(step / 2) - rise(-step / 2)) / step
            doubt = abs(right - left) + abs((right + left) / 2 - central) + rounding / step
            if not math.isfinite(doubt):
                continue
            allowed = self._tolerance * max(abs(central), spread if math.isfinite(spread) else 0)
            floor = (
                rounding / step if step == STEPS[0] and self._tolerance == TOLERANCE_FLOAT64 else 0
            )
            if abs(claimed - central) <= allowed + floor:
                return Slope("agrees")
            estimates.append((doubt, central, allowed))
        if not estimates:
            return Slope("unclear")
        doubt, central, allowed = min(estimates)
        finer = estimates[: estimates.index((doubt, central, allowed))]
        if any(abs(slope - central) > allowed + MARGIN * (own + doubt) for own, slope, _ in finer):
            return Slope("unclear")  # the step has passed over a detail of the function
        # Rounding to half precision inside the function makes it flat to all but large steps.
        if central == 0 and abs(claimed - estimates[-1][1]) <= TOLERANCE_COARSE * spread:
            return Slope("agrees")
        if not math.isfinite(claimed):
            clear = MARGIN * doubt < TOLERANCE_COARSE * abs(central)
        else:
            clear = abs(claimed - central) > allowed + MARGIN * doubt
        return Slope("differs" if clear else "unclear", claimed, central)

    def _direction(self, tensor: Tensor, size: int | None) -> Tensor:
        """In proportion to each element, so that tiny positive values stay positive."""
        finite = tensor.isfinite()
        magnitude = torch.where(finite, tensor, 0).abs()
        usual = magnitude.mean().item() or 1.0
        direction = self.random_like(tensor) * torch.where(magnitude > 0, magnitude, usual) * finite
        if size is not None and tensor.numel() > size:
            chosen = torch.zeros(tensor.numel(), dtype=torch.bool, device="cpu")
            chosen[torch.randint(len(chosen), (size,), generator=self._generator, device="cpu")] = (
                True
            )
            direction = direction * chosen.view(tensor.shape).to(tensor.device)
        return direction


def _rounding(weights: list[Tensor], outputs: list[Tensor]) -> float:
    """About how much of a weighted change in the outputs is their rounding."""
    sizes = [w * torch.where(y.isfinite(), y, 0) for w, y in zip(weights, outputs, strict=True)]
    return sum(4 * torch.finfo(size.dtype).eps * math.sqrt(_dot(size, size)) for size in sizes)


def gradients(
    outputs: list[Tensor], inputs: Sequence[Tensor], upstream: list[Tensor], again: bool = False
) -> list[Tensor]:
    """Zero for an input that gets none. `again` makes the result differentiable."""
    pairs = [(y, u) for y, u in zip(outputs, upstream, strict=True) if y.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if pairs:
        roots, weights = zip(*pairs, strict=True)
        found = nodes.gradients(roots, weights, inputs, again)
    dense = (g.to_dense() if g is not None and g.is_sparse else g for g in found)
    return [torch.zeros_like(x) if g is None else g for g, x in zip(dense, inputs, strict=True)]
