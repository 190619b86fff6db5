"""Reads what a learning-rate scheduler holds without running any of its code."""

import functools
import numbers
from types import FunctionType
from typing import Any, NamedTuple

from torch.optim import lr_scheduler

_TRAINING_STEPS = "num_training_steps"  # as transformers and diffusers call a schedule's length


class Length(NamedTuple):
    """The calls of `step()` after which a schedule is over."""

    steps: int
    counts_batches: bool  # its class is made to be stepped on every batch


def parts(scheduler: Any) -> list[Any]:
    """The schedulers that a `SequentialLR` runs in turn."""
    is_sequential = isinstance(scheduler, lr_scheduler.SequentialLR)
    return list(vars(scheduler).get("_schedulers", ())) if is_sequential else []


def position(scheduler: Any) -> float | None:
    """How far it has been stepped. Some are given fractions of an epoch."""
    value = vars(scheduler).get("last_epoch")
    return value if isinstance(value, int | float) else None


def base_rate(scheduler: Any) -> float | None:
    """That of the first group, as with `last_rate`."""
    return _first(vars(next(iter(parts(scheduler)), scheduler)).get("base_lrs"))


def last_rate(scheduler: Any) -> float | None:
    return _first(vars(scheduler).get("_last_lr"))


def has_memory(scheduler: Any) -> bool:
    """False if each step does the same to the optimizer's rate, wherever the schedule stands."""
    if isinstance(scheduler, lr_scheduler.StepLR):
        return bool(scheduler.step_size != 1)
    return not isinstance(scheduler, lr_scheduler.ExponentialLR | lr_scheduler.MultiplicativeLR)


def declared_length(scheduler: Any) -> Length | None:
    held = vars(scheduler)
    if inner := parts(scheduler):
        last, milestones = declared_length(inner[-1]), held.get("_milestones") or [0]
        return last and last._replace(steps=int(milestones[-1]) + last.steps)
    steps, counts_batches = None, False
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        steps, counts_batches = held.get("total_steps"), True
    elif isinstance(scheduler, lr_scheduler.LambdaLR):
        steps, counts_batches = _training_steps(next(iter(held.get("lr_lambdas", ())), None)), True
    elif isinstance(scheduler, lr_scheduler.CosineAnnealingLR):
        steps = held.get("T_max")
    elif isinstance(scheduler, lr_scheduler.PolynomialLR) or _is_linear_decay(scheduler):
        steps = held.get("total_iters")
    if isinstance(steps, numbers.Real) and 1 <= float(steps) < 2**53:
        return Length(int(float(steps)), counts_batches)
    return None


def _is_linear_decay(scheduler: Any) -> bool:
    """One that rises is a warm-up, and says nothing of the run's length."""
    is_linear = isinstance(scheduler, lr_scheduler.LinearLR)
    return is_linear and scheduler.end_factor < scheduler.start_factor


def _training_steps(function: Any) -> Any:
    if type(function) is functools.partial:
        return function.keywords.get(_TRAINING_STEPS)
    if type(function) is FunctionType and _TRAINING_STEPS in function.__code__.co_freevars:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        return cells[_TRAINING_STEPS].cell_contents
    return None


def _first(rates: Any) -> float | None:
    return rates[0] if type(rates) is list and rates and isinstance(rates[0], float) else None
