"""Oracles that users register for optimizers of their own."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .base import WEIGHT, Inputs, Oracle, Outputs

UserRule = Callable[[Any, Any, dict[str, Any], dict[str, Any]], tuple[Any, Mapping[str, Any]]]

REGISTERED: weakref.WeakKeyDictionary[type, Oracle] = weakref.WeakKeyDictionary()


def register_oracle(optimizer_class: type, rule: UserRule) -> None:
    if not isinstance(optimizer_class, type):
        given = type(optimizer_class).__name__
        raise TypeError(f"register_oracle takes an optimizer class, not an instance of {given}")
    if not callable(rule):
        raise TypeError("register_oracle takes a function rule(weight, grad, state, group)")
    name = optimizer_class.__name__
    REGISTERED[optimizer_class] = Oracle(name, partial(_apply, rule), installed=(), required=())


def _apply(rule: UserRule, step: Inputs) -> Outputs:
    numpy = sys.modules.get("numpy")  # if the rule uses it, its warnings would be new output
    with numpy.errstate(all="ignore") if numpy else contextlib.nullcontext():
        returned = rule(step.weight, step.grad, dict(step.state), dict(step.settings))
    match returned:
        case (weight, Mapping() as state):
            return {**state, WEIGHT: weight}
    raise TypeError("an oracle returns (new_weight, new_state), where new_state is a dict")
