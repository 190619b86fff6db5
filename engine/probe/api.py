"""The scenario API's calls, with or without a live probe."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..records.loop import Logged
from . import session
from .compat.state import never_compiled
from .startup.devices import chosen_device
from .tensors.norms import readable
from .tensors.readback import Values


def _watching() -> session.Probe | None:
    """The probe, if a runner hears it."""
    probe = session.current
    if probe is None or not probe.active:
        return None
    probe.connect()
    probe.note_test()
    return None if probe.link.closed else probe


def device() -> torch.device:
    return chosen_device(session.current.settings.device if session.current else None)


def watch(model: torch.nn.Module, name: str) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"engine.watch takes a torch.nn.Module, not {type(model).__name__}")
    if probe := session.current:
        probe.guarded(None, probe.catalog.watch, model, str(name))
        for track in probe.tracks:
            if any(param.info is None for param in track.params):
                track.name, track.announced = "", False


@never_compiled
def log(values: dict[str, Any]) -> None:
    tensors, numbers = {}, {}
    for name, value in values.items():
        tensor = readable(value) if isinstance(value, torch.Tensor) else None
        if tensor is not None and tensor.numel() == 1 and not tensor.is_complex():
            tensors[name] = tensor
        elif hasattr(value, "__float__") and not isinstance(value, torch.Tensor):
            numbers[name] = float(value)
        else:
            raise TypeError(f"engine.log: {name} must be one number, not {type(value).__name__}")
    if probe := _watching():
        step = probe.clock.step

        def arrived(arrays: list[Values]) -> None:
            numbers.update({name: a.item() for name, a in zip(tensors, arrays, strict=True)})
            probe.emit(Logged(step=step, values=numbers))

        probe.guarded(None, probe.readback.later, list(tensors.values()), arrived)
        probe.guarded(None, probe.link.flush)


@never_compiled
def compare(name: str, actual: Any, expected: Any, rtol: float | None, atol: float | None) -> None:
    from .checks.twins.compare import compare

    probe = _watching()
    compare(probe, name, actual, expected, rtol, atol)
    if probe:
        probe.clock.compared()
        probe.checkpoint("script")


def register_oracle(optimizer_class: type, rule: Callable[..., Any]) -> None:
    from ..oracles.custom import register_oracle

    register_oracle(optimizer_class, rule)


def gradcheck(function: Callable[..., Any], inputs: Sequence[Any]) -> None:
    from .checks.gradcheck.explicit import gradcheck

    probe = _watching()
    gradcheck(probe, function, *inputs)
    if probe:
        probe.checkpoint("script")


@never_compiled
def pause(reason: str) -> None:
    if probe := _watching():
        probe.stepper.script_pause(str(reason))
        probe.checkpoint("script")
