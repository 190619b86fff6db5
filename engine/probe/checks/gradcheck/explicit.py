"""`engine.gradcheck`, and the report that it shares with `--gradcheck`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ....records.autograd import GradientChecked
from ....records.base import Place
from ....rules.wording import gradients
from ...script.frames import is_user_file, place_at, user_place
from .trial import Result, Trial, function_class, is_continuous, name_of

if TYPE_CHECKING:
    from ...session import Probe


def gradcheck(probe: Probe | None, function: Callable[..., Any], *inputs: Any) -> None:
    if isinstance(function, type) and hasattr(function, "apply"):
        function = function.apply
    if not callable(function):
        raise TypeError(f"engine.gradcheck takes a function first, not {type(function).__name__}")
    continuous = [index for index, value in enumerate(inputs) if is_continuous(value)]
    if not continuous:
        raise ValueError("engine.gradcheck needs a floating-point tensor among the inputs")
    checked = [index for index in continuous if inputs[index].requires_grad] or continuous
    trial = Trial(function, inputs, checked)
    if probe is None:
        result = trial.run(second_order=True)
        record = _record(0, function, result, explicit=True)
        if not record.passed:
            raise AssertionError(
                "\n".join([gradients.message(record), *gradients.evidence(record)])
            )
        if result.unclear:
            warnings.warn(f"{record.function} was not checked: {result.unclear}", stacklevel=4)
        return
    probe.active = False  # the calls that follow are no part of the training
    try:
        result = trial.run(second_order=True)
    finally:
        probe.active = True
    report(probe, function, result, explicit=True)


def report(probe: Probe, function: Callable[..., Any], result: Result, explicit: bool) -> None:
    step = probe.clock.step + (probe.clock.step_looks_complete and not explicit)
    record = _record(step, function, result, explicit)
    key = f"gradcheck {record.function}"
    probe.connect()
    if result.unclear and record.passed:
        probe.unchecked(key, f"the backward of {record.function}: {result.unclear}")
        return
    if result.first_order_only:
        text = f"the second derivative of {record.function}, which is first-order only"
        probe.unchecked(key, text)
    probe.emit(record)
    if not record.passed:
        probe.alarm()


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
