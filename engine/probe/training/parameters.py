"""What the probe knows of a model, a parameter and an optimizer. None keeps its subject alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn

from ...records.base import Place
from ...records.loop import ParamInfo
from ..compat import modules
from ..script import naming
from .scheduler import Income

State = TypeVar("State")


@dataclass(slots=True, eq=False)
class Model:
    label: str
    root: weakref.ref[nn.Module]


@dataclass(slots=True, eq=False)
class Param:
    id: int
    name: str
    model: Model | None = None
    owner: weakref.ref[nn.Module] | None = None
    attribute: str = ""
    tracks: list[Track] = field(default_factory=list)  # those whose optimizers hold it
    master: Param | None = None  # the master weight that is optimized in its place
    master_of: Param | None = None
    replica_ranks: list[int] = field(default_factory=list)
    info: ParamInfo | None = None  # as last announced
    layout: tuple[Any, ...] = ()  # the shape, dtype and device in `info`

    def tensor(self) -> Tensor | None:
        """Found through its optimizer, or else through its module."""
        for track in self.tracks:
            for param, tensor in zip(track.params, track.tensors(), strict=False):
                if param is self:
                    return tensor
        return self.module_tensor()

    def module(self) -> nn.Module | None:
        return self.owner() if self.owner else None

    def module_tensor(self) -> Tensor | None:
        module = self.module()
        if module is None:
            return None
        registered = modules.parameters(module)
        if self.attribute in registered:
            return registered[self.attribute]
        return next((t for n, t, _ in naming.own_parameters(module) if n == self.attribute), None)


@dataclass(slots=True, eq=False, weakref_slot=True)
class Track:
    """One optimizer with its parameters."""

    optimizer: weakref.ref[Any]
    place: Place | None  # where it was built
    id: int = -1  # given when it is first announced
    name: str = ""
    params: list[Param] = field(default_factory=list)  # in the order of its groups
    signature: list[Any] | None = None  # what `params` was made from
    steps: int = 0  # calls, fused skips included
    updates: int = 0  # steps that are known not to have been skipped
    income: Income = field(default_factory=Income)
    last_step_at: float | None = None
    last_step_number: int = -1  # among the optimizer steps of all tracks
    reached: bool = False  # by any backward
    bypassed: bool = False  # no step is expected of it: see `bypass.py`
    announced: bool = False
    wrapper: weakref.ref[Any] | None = None  # what steps it, where that is no optimizer
    _states: dict[Any, Any] = field(default_factory=dict)

    def groups(self) -> list[dict[str, Any]]:
        return getattr(self.optimizer(), "param_groups", None) or []

    def tensors(self) -> list[Tensor]:
        return tensors_of(self.groups())

    def state(self, make: Callable[[], State]) -> State:
        """What `make` gave when it was first passed here. It dies with the track."""
        if make not in self._states:
            self._states[make] = make()
        return self._states[make]


def tensors_of(groups: Sequence[dict[str, Any]]) -> list[Tensor]:
    return [tensor for group in groups for tensor in group["params"]]
