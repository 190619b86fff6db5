"""The scenario API. No script needs it, and each call also works under plain `python`.

The names in `__all__` are public. The package's modules are not.
"""

from __future__ import annotations

import importlib
import sys

TYPE_CHECKING = False  # every watched process loads this file, so it imports next to nothing
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    import torch

__all__ = ["compare", "device", "gradcheck", "log", "pause", "register_oracle", "watch"]

_ALIAS = "_torch_tui_engine"


def _api() -> Any:
    """Under `tui run`, the live probe belongs to a second copy of this package."""
    importlib.import_module("torch")
    return importlib.import_module(f"{_ALIAS if _ALIAS in sys.modules else __name__}.probe.api")


def device() -> torch.device:
    """The device given with `--device`, or else the best one available."""
    return _api().device()


def watch(model: torch.nn.Module, name: str) -> None:
    """Choose the name under which a model and its optimizer are shown."""
    _api().watch(model, name)


def log(**values: float | torch.Tensor) -> None:
    """Chart numbers at the current step."""
    _api().log(values)


def compare(
    name: str, actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Declare that two tensors, modules, optimizers or collections of them should be equal.

    The tolerances default to ones that suit each tensor's dtype. A failure is a `twin-mismatch`
    finding under `tui run`, and an AssertionError otherwise.
    """
    _api().compare(name, actual, expected, rtol, atol)


def gradcheck(function: Callable[..., Any], *inputs: Any) -> None:
    """Check a function's first and second derivatives against its values, in float64.

    A failure is a `wrong-backward` finding under `tui run`, and an AssertionError otherwise.
    """
    _api().gradcheck(function, inputs)


def pause(reason: str = "") -> None:
    """Pause here if a dashboard is open."""
    _api().pause(reason)


def register_oracle(optimizer_class: type, rule: Callable[..., Any]) -> None:
    """Check each step of an optimizer class against `rule(weight, grad, state, group)`.

    The rule returns the new weight and a dict of the new state. It is given float64 samples that
    take element-wise operations, numpy's among them, and work out their own tolerance.
    """
    _api().register_oracle(optimizer_class, rule)
