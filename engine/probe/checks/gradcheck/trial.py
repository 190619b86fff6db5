"""Checks one function on copies of its inputs, and leaves every random generator as it was."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ....records.autograd import GradientMismatch
from ...compat.modes import no_autocast
from ...compat.tensors import tree_leaves, tree_map_only
from ...graph.walk import walk
from ...tensors.randomness import random_states_kept
from ...tensors.readable import dtype_name
from .products import product_eps
from .slopes import TOLERANCE_COARSE, Arithmetic, Function, Slope, Slopes, gradients

_UNIFORM_UPSTREAM = 0.37  # any value but 1


@dataclass
class Result:
    mismatches: list[GradientMismatch] = field(default_factory=list)
    unclear: str = ""  # why there is no verdict for some input
    error: str = ""  # what the backward raised
    first_order_only: bool = False
    dtype: str = "float64"


class BackwardFailed(Exception):
    pass


def function_class(function: Any) -> Any:
    """The Function whose `apply` this is, or None."""
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def name_of(function: Any) -> str:
    return getattr(function_class(function) or function, "__name__", type(function).__name__)


def _argument_names(function: Any, count: int) -> list[str]:
    kind = function_class(function)
    try:
        parameters = inspect.signature(kind.forward if kind else function).parameters.values()
    except (TypeError, ValueError):
        return [f"input {i}" for i in range(count)]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if kind and kind.setup_context is torch.autograd.Function.setup_context:
        names = names[1:]  # the context
    return [names[i] if i < len(names) else f"input {i}" for i in range(count)]


def is_continuous(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _same_random_numbers(arguments: Sequence[Any]) -> AbstractContextManager[None]:
    leaves = tree_leaves(list(arguments))
    return random_states_kept(leaf for leaf in leaves if isinstance(leaf, torch.Generator))


class Trial:
    """`checked` are the positions of the arguments to differentiate by."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], checked: list[int]):
        self._function, self._originals, self._checked = function, arguments, checked
        self._arguments = list(arguments)
        names = _argument_names(function, len(arguments))
        self._names = [names[i] for i in checked]
        self._generator = torch.Generator().manual_seed(0)

    def run(self, second_order: bool) -> Result:
        """An error in the forward, with the inputs as given, is raised."""
        with (
            _same_random_numbers(self._originals),
            torch.inference_mode(False),
            torch.enable_grad(),
            no_autocast(),
        ):
            try:
                return self._run(_widened, second_order)
            except Exception:  # such as a kernel, or a constant inside, that is float32 only
                pass
            try:
                return self._run(torch.Tensor.detach, second_order)
            except BackwardFailed as failure:
                return Result(error=str(failure), dtype=self._dtype())

    def _dtype(self) -> str:
        return dtype_name(self._arguments[self._checked[0]].dtype)

    def _run(self, convert: Callable[[Tensor], Tensor], second_order: bool) -> Result:
        self._arguments = tree_map_only(Tensor, convert, list(self._originals))
        point = [self._arguments[i] for i in self._checked]
        leaves = [tensor.detach().requires_grad_() for tensor in point]
        outputs, again = self._call(leaves), self._call(leaves)
        result = Result(dtype=self._dtype())
        if not outputs:
            return Result(unclear="it returns no floating-point tensor with a gradient")
        if not all(map(_repeats, outputs, again)):
            return Result(unclear="two calls with the same inputs and seeds gave different outputs")
        ones = [torch.ones_like(y) for y in outputs]
        try:
            gradients(outputs, leaves, ones)
        except Exception as error:
            raise BackwardFailed(f"{type(error).__name__}: {error}") from error
        arithmetic = Arithmetic(
            all(torch.finfo(t.dtype).bits == 64 for t in (*point, *outputs)),
            product_eps(point, lambda: gradients(self._call(leaves), leaves, ones)),
        )
        self._compare(self._call, point, self._names, 1, arithmetic, result)
        if second_order and not result.mismatches:
            self._compare_second_order(point, outputs, arithmetic, result)
        return result

    def _call(self, point: Sequence[Tensor]) -> list[Tensor]:
        arguments = list(self._arguments)
        for position, tensor in zip(self._checked, point, strict=True):
            arguments[position] = tensor
        with _same_random_numbers(arguments):
            returned = self._function(*tree_map_only(Tensor, torch.clone, arguments))
        outputs = [y for y in tree_leaves(returned) if is_continuous(y)]
        return [y for y in outputs if y.requires_grad]

    def _compare(
        self,
        function: Function,
        point: list[Tensor],
        names: list[str],
        order: int,
        arithmetic: Arithmetic,
        result: Result,
    ) -> None:
        slopes = Slopes(function, self._generator, arithmetic)
        for index, name in enumerate(names):
            slope = slopes.compare(point, index) if point[index].numel() else Slope("agrees")
            if slope.outcome == "unclear":
                result.unclear = f"finite differences for {name} are too noisy to judge by"
            elif slope.outcome == "differs":
                mismatch = GradientMismatch(
                    input=name,
                    order=order,
                    from_backward=slope.from_backward,
                    from_differences=slope.from_differences,
                    hint=_hint(slopes, point, index, slope) if order == 1 else "",
                )
                result.mismatches.append(mismatch)

    def _compare_second_order(
        self, point: list[Tensor], outputs: list[Tensor], arithmetic: Arithmetic, result: Result
    ) -> None:
        count = len(point)

        def backward(values: Sequence[Tensor]) -> list[Tensor]:
            inputs = values[:count]
            return gradients(self._call(inputs), inputs, [u.clone() for u in values[count:]], True)

        draw = Slopes(backward, self._generator, arithmetic).random_like
        wider = [*point, *(draw(y) for y in outputs)]
        try:
            first = backward([tensor.detach().requires_grad_() for tensor in wider])
            graph = walk(g.grad_fn for g in first if g.grad_fn is not None)
            if any(type(node).__name__ == "Error" for node in graph.nodes):  # once_differentiable
                result.first_order_only = True
                return
            names = [*self._names, *["grad_output"] * len(outputs)]
            self._compare(backward, wider, names, 2, arithmetic, result)
        except (
            RuntimeError,
            TypeError,
        ):  # a refusal is loud; only a silent wrong answer is a fault
            result.first_order_only = True


def _widened(tensor: Tensor) -> Tensor:
    if not is_continuous(tensor):
        return tensor
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _repeats(first: Tensor, second: Tensor) -> bool:
    slack = 64 * torch.finfo(first.dtype).eps  # atomic adds on a GPU sum in any order
    return first.shape == second.shape and torch.allclose(first, second, slack, slack, True)


def _hint(slopes: Slopes, point: list[Tensor], index: int, slope: Slope) -> str:
    if slope.from_differences == 0:
        return "the forward is flat in it, as in a straight-through estimator"
    if slope.from_backward == 0:
        return "the backward gives it no gradient"
    if abs(slope.from_backward / slope.from_differences + 1) < TOLERANCE_COARSE**2:
        return "the sign is reversed, as in a gradient reversal layer"
    if slopes.compare(point, index, 1.0).outcome != "agrees":
        return ""
    if slopes.compare(point, index, _UNIFORM_UPSTREAM).outcome == "agrees":
        return "it is right only while all elements of grad_output are equal"
    return "it is right only while grad_output is 1: multiply by grad_output"
