"""What the probe knows of a model, a parameter and an optimizer. None keeps its subject alive."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn

from ...records.base import Place
from ...records.loop import ParamInfo
from ..compat import modules
from ..script import naming
from .scheduler import Income

State = TypeVar("State")
_id, _grad = operator.attrgetter("id"), operator.attrgetter("grad")


@dataclass(slots=True, eq=False)
class Model:
    label: str
    root: weakref.ref[nn.Module]


class FlatPlace(NamedTuple):
    master: Param
    offset: int | None  # None unless all of the parameter is known to lie there


class Turn(NamedTuple):
    """For a track that is one flat master, which its optimizer holds only while stepping it."""

    master: weakref.ref[Tensor]
    groups: list[str]  # the names of those that the optimizer has then
    at: int  # the master's among them


@dataclass(slots=True, eq=False)
class Param:
    id: int
    name: str
    model: Model | None = None
    owner: weakref.ref[nn.Module] | None = None
    attribute: str = ""
    tracks: list[Track] = field(default_factory=list)  # those whose optimizers hold or cover it
    master: Param | None = None  # the master weight that is optimized in its place
    master_of: Param | None = None
    started_alike: bool = False  # with another, so only their order says which master is whose
    flat: FlatPlace | None = None  # the flat master that covers it
    is_flat: bool = False  # it is such a master
    is_swapped: bool = False  # FSDP keeps it, and puts a stand-in in its module at times
    shard_ranks: list[int] = field(default_factory=list)
    replica_ranks: list[int] = field(default_factory=list)
    info: ParamInfo | None = None  # as last announced
    layout: tuple[Any, ...] = ()  # the shape, dtype and device in `info`
    norm: float | None = None  # after its last step; kept only for a large weight
    skims: int = 0  # the steps since that norm was read from all of it

    def tensor(self) -> Tensor | None:
        """Found through its optimizer, or else through its module."""
        for track in () if self.flat else self.tracks:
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
            return registered.get(self.attribute)  # under ZeRO-3, `[]` can gather it
        return next((t for n, t, _ in naming.own_parameters(module) if n == self.attribute), None)


class _StateGetter(Protocol):
    def __call__(self, make: Callable[[], State], /) -> State: ...


class _States(dict[Any, Any]):
    def __missing__(self, make: Callable[[], Any]) -> Any:
        return self.setdefault(make, make())


@dataclass(eq=False)
class Track:
    """One optimizer with its parameters."""

    optimizer: weakref.ref[Any]
    place: Place | None  # where it was built
    id: int = -1  # given when it is first announced
    name: str = ""
    params: list[Param] = field(default_factory=list)  # in the order of its groups
    covered: list[Param] = field(default_factory=list)  # by the flat masters among those
    turn: Turn | None = None
    signature: list[Any] | None = None  # what `params` was made from
    steps: int = 0  # calls, fused skips included
    updates: int = 0  # steps that are known not to have been skipped
    income: Income = field(default_factory=Income)
    last_step_at: float | None = None
    last_step_number: int = -1  # among the optimizer steps of all tracks
    reached: bool = False  # by any backward
    loss_scale: float | None = None  # of the latest of those whose loss has arrived
    bypassed: bool = False  # no step is expected of it: see `bypass.py`
    announced: bool = False
    wrapper: weakref.ref[Any] | None = None  # what steps it, where that is no optimizer
    # `state(make)` is what `make` gave when it was first passed here. It dies with the track.
    state: _StateGetter = field(default_factory=lambda: _States().__getitem__)

    def groups(self) -> list[dict[str, Any]]:
        if self.turn is None:
            return getattr(self.optimizer(), "param_groups", None) or []
        known, names, own = self.turn
        held = [] if (master := known()) is None else [master]
        return [{"name": name, "params": held * (at == own)} for at, name in enumerate(names)]

    def tensors(self) -> list[Tensor]:
        return tensors_of(self.groups())


def tensors_of(groups: Sequence[dict[str, Any]]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for group in groups:
        tensors += group["params"]
    return tensors


def gradients_of(tensors: Iterable[Tensor]) -> list[Any]:
    return list(map(_grad, tensors))


def ids_of(items: Iterable[Param | Track]) -> list[int]:
    return list(map(_id, items))
