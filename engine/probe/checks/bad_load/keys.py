"""Finds lenient loads that skipped keys and left weights unfilled.

A loader may try one naming after another, so loads are judged together, once a model is used.
"""

import sys
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from ....records.base import Place
from ....records.loads import SkippedKeys
from ...compat.tensors import version
from ...script.naming import class_name
from ...script.variables import is_a
from ...training.check import Check
from ...training.checkpoints import storage_of, tensors_by_key
from ...training.context import Context
from ...training.events import LiveBackward, LoopCall, ModuleCall, WeightsLoad
from ...training.placement import has_process_group
from .pairing import Shapes, pair

MAX_WAITING = 16  # loads that are yet to be judged
LISTED_KEYS = 20


@dataclass(slots=True)
class _Source:
    """The memory of a loaded tensor, under whatever name it is tried."""

    is_used: bool = False


class _Target(NamedTuple):
    id: int
    version: int
    shape: tuple[int, ...] | None


@dataclass(slots=True)
class _Load:
    module: weakref.ref[Module]
    model: str
    keys: int
    skipped: Shapes
    sources: dict[str, _Source]  # of the skipped keys
    nested: list[str]
    unfilled: dict[str, _Target]
    held: set[int]  # the ids of all the module's tensors
    place: Place | None
    filled: set[int] = field(default_factory=set)  # those of them that this load or a later one has


class SkippedKeysCheck(Check):
    name = "bad-load (keys)"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._waiting: deque[_Load] = deque(maxlen=MAX_WAITING)
        self._sources: weakref.WeakKeyDictionary[Any, _Source] = weakref.WeakKeyDictionary()
        # The modules that a lenient load has filled in part, as each shard of a checkpoint does.
        self._partly_filled: set[int] = set()

    def loop_call(self, call: LoopCall) -> None:
        if not isinstance(call, WeightsLoad):
            return
        missing, unexpected = set(call.missing), set(call.unexpected)
        for key, value in dict.items(call.given or {}):
            if key not in unexpected:
                self._source(value).is_used = True
        if not (missing or self._waiting):
            return
        self.context.wake()
        tensors = tensors_by_key(call.module)
        # Batch norm does not list its counter as missing, even if it got none.
        offered = tensors.keys() if call.given is None else dict.keys(call.given) & tensors.keys()
        filled = {id(tensors[key]) for key in offered - missing}
        if filled:
            self._partly_filled.add(id(call.module))
        if missing and unexpected:
            self._waiting.append(self._describe(call, tensors))
        for load in self._waiting:
            load.filled |= filled & load.held

    def _source(self, value: Any) -> _Source:
        storage = storage_of(value)
        return _Source() if storage is None else self._sources.setdefault(storage, _Source())

    def _describe(self, call: WeightsLoad, tensors: dict[str, Tensor]) -> _Load:
        given, missing, has_shapes = call.given or {}, set(call.missing), call.given is not None
        values = {key: dict.get(given, key) for key in sorted(call.unexpected)}
        unfilled = {
            key: _Target(id(tensor), _version(tensor), _shape(tensor) if has_shapes else None)
            for key, tensor in tensors.items()
            if key in missing
        }
        return _Load(
            module=weakref.ref(call.module),
            model=class_name(call.module),
            keys=len(given) if has_shapes else len(tensors) - len(unfilled) + len(values),
            skipped={key: _shape(value) for key, value in values.items()},
            sources={key: self._source(value) for key, value in values.items()},
            nested=[key for key, value in values.items() if _holds_tensors(value)],
            unfilled=unfilled,
            held=set(map(id, tensors.values())),
            place=call.place,
        )

    def forward_began(self, call: ModuleCall) -> None:
        self._settle()

    def backward_began(self, backward: LiveBackward) -> None:
        self._settle()

    def process_ended(self) -> None:
        self._settle()

    def _settle(self) -> None:
        while self._waiting:
            self._report(self._waiting.popleft())
        self._partly_filled.clear()
        self.context.rest(sys.maxsize)

    def _report(self, load: _Load) -> None:
        unfilled = _still_unfilled(load)
        skipped = {k: shape for k, shape in load.skipped.items() if not load.sources[k].is_used}
        if not (skipped and unfilled):
            return
        pairs, extra_parts, lacking_parts = pair(skipped, unfilled)
        was_filled = bool(load.filled) or len(unfilled) < len(load.unfilled)
        was_filled |= id(load.module()) in self._partly_filled
        if was_filled and not pairs:
            return
        parts = set(next(iter(skipped)).split("."))
        likest_first = sorted(unfilled, key=lambda key: -len(parts.intersection(key.split("."))))
        self.context.emit(
            SkippedKeys(
                step=self.loop.step,
                model=load.model,
                keys=load.keys,
                used=load.keys - len(skipped),
                skipped=([key for key, _ in pairs] or list(skipped))[:LISTED_KEYS],
                unfilled=([key for _, key in pairs] or likest_first)[:LISTED_KEYS],
                paired=len(pairs),
                extra_parts=extra_parts[:LISTED_KEYS],
                lacking_parts=lacking_parts[:LISTED_KEYS],
                nested=load.nested[:LISTED_KEYS],
                model_was_filled=was_filled,
                place=load.place,
            )
        )


def _still_unfilled(load: _Load) -> Shapes:
    """The script may also have copied into a weight by hand. DDP's broadcast would look alike."""
    module = load.module()
    now = {} if module is None or has_process_group() else tensors_by_key(module)
    versions = {id(tensor): _version(tensor) for tensor in now.values()}
    return {
        key: target.shape
        for key, target in load.unfilled.items()
        if target.id not in load.filled
        if versions.get(target.id, target.version) == target.version
    }


def _version(tensor: Tensor) -> int:
    return -1 if is_lazy(tensor) or tensor.is_inference() else int(version(tensor))


def _shape(value: Any) -> tuple[int, ...] | None:
    has_shape = is_a(value, Tensor) and not (is_lazy(value) or value.is_nested)
    return tuple(value.shape) if has_shape else None


def _holds_tensors(value: Any) -> bool:
    return is_a(value, dict) and is_a(next(iter(dict.values(value)), None), Tensor)
