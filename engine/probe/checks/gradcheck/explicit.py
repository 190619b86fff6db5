"""`engine.gradcheck`, and the report that it shares with `--gradcheck`."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from ....records.autograd import GradientChecked
from ....records.base import Place
from ....records.wording import gradcheck_evidence, gradcheck_message
from ...script.frames import is_user_file, place_at, user_place
from ...training.context import Context
from .trial import Result, Trial, function_class, is_continuous, name_of


def prepare(function: Any, inputs: Sequence[Any]) -> tuple[Callable[..., Any], Trial]:
    """A wrong call raises."""
    if isinstance(function, type) and hasattr(function, "apply"):
        function = function.apply
    if not callable(function):
        raise TypeError(f"engine.gradcheck takes a function first, not {type(function).__name__}")
    continuous = [index for index, value in enumerate(inputs) if is_continuous(value)]
    if not continuous:
        raise ValueError("engine.gradcheck needs a floating-point tensor among the inputs")
    checked = [index for index in continuous if inputs[index].requires_grad] or continuous
    return function, Trial(function, inputs, checked)


def raise_if_wrong(function: Callable[..., Any], result: Result) -> None:
    record = _record(0, function, result, explicit=True)
    if not record.passed:
        raise AssertionError("\n".join([gradcheck_message(record), *gradcheck_evidence(record)]))
    if result.unclear:
        warnings.warn(f"{record.function} was not checked: {result.unclear}", stacklevel=4)


def report(context: Context, function: Callable[..., Any], result: Result, explicit: bool) -> None:
    step = context.loop.step + (context.loop.step_looks_complete and not explicit)
    record = _record(step, function, result, explicit)
    key = f"gradcheck {record.function}"
    if result.unclear and record.passed:
        context.unchecked(key, f"the backward of {record.function}: {result.unclear}")
        return
    if result.first_order_only:
        text = f"the second derivative of {record.function}, which is first-order only"
        context.unchecked(key, text)
    context.emit(record)
    if not record.passed:
        context.alarm()


def _record(step: int, function: Any, result: Result, explicit: bool) -> GradientChecked:
    return GradientChecked(
        step=step,
        function=name_of(function),
        passed=not (result.mismatches or result.error),
        explicit=explicit,
        place=_backward_place(function) or user_place(),
        mismatches=result.mismatches,
        error=result.error,
        first_order_only=result.first_order_only,
        dtype=result.dtype,
    )


def _backward_place(function: Any) -> Place | None:
    backward = getattr(function_class(function), "backward", None)
    code = getattr(backward and inspect.unwrap(backward), "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return None
    return place_at(code.co_filename, code.co_firstlineno)
