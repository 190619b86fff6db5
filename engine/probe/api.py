"""The scenario API's calls, with or without a live probe."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..oracles import custom
from . import session
from .checks.gradcheck import explicit
from .checks.twins import declared
from .compat.compiler import never_compiled
from .compat.modes import is_recording, unobserved
from .startup.devices import chosen_device
from .tensors.readable import scalar
from .training.logbook import API


def _watching() -> session.Probe | None:
    """The probe, if a runner hears it."""
    probe = session.current
    if probe is None or not probe.guard.active:
        return None
    probe.guard.run(probe.connection.connect)
    probe.guard.run(probe.state.note_test)
    return None if probe.connection.link.closed else probe


def device() -> torch.device:
    return chosen_device(session.current.settings.device if session.current else None)


def watch(model: torch.nn.Module, name: str) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"engine.watch takes a torch.nn.Module, not {type(model).__name__}")
    if probe := session.current:
        probe.guard.enter(unobserved(probe.state.name_model), model, str(name))


@never_compiled
@unobserved
def log(values: dict[str, Any]) -> None:
    numbers = []
    for name, value in values.items():
        if scalar(value) is not None:
            numbers.append((name, value))
        elif hasattr(value, "__float__") and not isinstance(value, torch.Tensor):
            numbers.append((name, float(value)))
        else:
            raise TypeError(f"engine.log: {name} must be one number, not {type(value).__name__}")
    if not is_recording() and (probe := _watching()):
        probe.guard.run(probe.state.logbook.write, API, numbers)
        probe.guard.run(probe.connection.link.flush)


@never_compiled
def compare(name: str, actual: Any, expected: Any, rtol: float | None, atol: float | None) -> None:
    probe = _watching()
    loop = probe.context.loop if probe else None
    twin = declared.measure(loop, name, actual, expected, rtol, atol)
    if probe is None:
        declared.raise_if_apart(twin)
        return
    probe.guard.run(declared.report, probe.context, twin)
    probe.state.clock.compared()
    probe.guard.run(probe.safe_points.reach, "script")


def register_oracle(optimizer_class: type, rule: Callable[..., Any]) -> None:
    custom.register_oracle(optimizer_class, rule)


def gradcheck(function: Callable[..., Any], inputs: Sequence[Any]) -> None:
    probe = _watching()
    function, trial = explicit.prepare(function, inputs)
    if probe is None:
        explicit.raise_if_wrong(function, trial.run(second_order=True))
        return
    with probe.guard.suspended():  # the calls that follow are no part of the training
        result = trial.run(second_order=True)
    probe.guard.run(explicit.report, probe.context, function, result, True)
    probe.guard.run(probe.safe_points.reach, "script")


@never_compiled
def pause(reason: str) -> None:
    if probe := _watching():
        probe.guard.run(probe.safe_points.script_pause, str(reason))
        probe.guard.run(probe.safe_points.reach, "script")
