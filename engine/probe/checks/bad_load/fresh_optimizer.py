"""Finds an optimizer that begins with no state, on weights that were saved beside such a state."""

import sys
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....records.base import Place
from ....records.loads import FreshOptimizer
from ...compat import schedulers
from ...training.check import Check
from ...training.checkpoints import (
    contents,
    first_state,
    saved_optimizer,
    storage_of,
    tensors_by_key,
)
from ...training.context import Context
from ...training.events import (
    FileLoad,
    LiveStep,
    LoopCall,
    OptimizerLoad,
    SchedulerBuilt,
    WeightsLoad,
)

# An optimizer whose first step comes later than this after the load begins a new phase.
SOON_STEPS = 16
MAX_LOADS = 64
MAX_SCHEDULERS = 64


@dataclass(slots=True, eq=False)
class _Saved:
    """An optimizer's state in a checkpoint."""

    params: int
    keys: set[str]  # of a parameter's state, which tell one kind of optimizer from another
    lr: float | None
    is_restored: bool = False


class _Origin(NamedTuple):
    """Where a loaded tensor came from."""

    checkpoint: list[_Saved]
    part_of: _Saved | None = None


@dataclass(slots=True)
class _Load:
    checkpoint: list[_Saved]
    module: weakref.ref[Any]
    keys: set[str]  # those that the checkpoint filled
    step: int
    place: Place | None
    stepped: set[int] = field(default_factory=set)  # the ids of the tensors that have been since

    def untouched(self) -> set[int]:
        """The ids of its weights. They are looked up late, since a move may replace them."""
        tensors = {} if (module := self.module()) is None else tensors_by_key(module)
        return {id(tensors[key]) for key in self.keys & tensors.keys()} - self.stepped


class FreshOptimizerCheck(Check):
    name = "bad-load (optimizer state)"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._origins: weakref.WeakKeyDictionary[Any, _Origin] = weakref.WeakKeyDictionary()
        self._loads: deque[_Load] = deque(maxlen=MAX_LOADS)
        self._schedulers: deque[weakref.ref[Any]] = deque(maxlen=MAX_SCHEDULERS)
        self._fresh: _Load | None = None  # for the step that is running, if it began with no state

    def loop_call(self, call: LoopCall) -> None:
        if isinstance(call, FileLoad):
            self._file_loaded(call.content)
        elif isinstance(call, WeightsLoad) and self._origins:
            self._weights_loaded(call)
        elif isinstance(call, OptimizerLoad):
            for origin in filter(None, map(self._origin_of, call.saved.state.values())):
                if origin.part_of:
                    origin.part_of.is_restored = True
        elif isinstance(call, SchedulerBuilt):
            self._schedulers.append(weakref.ref(call.scheduler))

    def _origin_of(self, value: Any) -> _Origin | None:
        storage = storage_of(value)
        return None if storage is None else self._origins.get(storage)

    def _file_loaded(self, content: dict[Any, Any]) -> None:
        values = list(contents(content))
        optimizers = list(filter(None, map(saved_optimizer, values)))
        if not any(optimizer.state for optimizer in optimizers):
            return
        checkpoint = [_Saved(o.params, set(map(str, o.state)), o.lr) for o in optimizers]
        origins = [(value, _Origin(checkpoint)) for value in values]
        for optimizer, saved in zip(optimizers, checkpoint, strict=True):
            origins += [(value, _Origin(checkpoint, saved)) for value in optimizer.state.values()]
        for value, origin in origins:
            if (storage := storage_of(value)) is not None:
                self._origins[storage] = origin

    def _weights_loaded(self, call: WeightsLoad) -> None:
        unexpected = set(call.unexpected)
        given = {k: v for k, v in dict.items(call.given or {}) if k not in unexpected}
        origins = {key: origin for key, v in given.items() if (origin := self._origin_of(v))}
        if origins:
            checkpoint, module = next(iter(origins.values())).checkpoint, weakref.ref(call.module)
            self._loads.append(_Load(checkpoint, module, set(origins), self.loop.step, call.place))
            self.context.wake()

    def step_began(self, step: LiveStep) -> None:
        self._fresh = None
        while self._loads and step.facts.step > self._loads[0].step + SOON_STEPS:
            self._loads.popleft()
        if not self._loads:
            self.context.rest(sys.maxsize)
            return
        held = set(map(id, step.tensors))
        if step.facts.is_main and not step.calls and not _state_of(step.optimizer):
            latest_first = reversed(self._loads)
            fitting = (x for x in latest_first if 2 * len(held & x.untouched()) > len(held))
            self._fresh = next(fitting, None)
        for load in self._loads:
            load.stepped |= held

    def step_ended(self, step: LiveStep) -> None:
        """Only now does it show what state this optimizer keeps."""
        load, self._fresh = self._fresh, None
        if load is None or not (keys := set(map(str, _state_of(step.optimizer)))):
            return
        unused = [saved for saved in load.checkpoint if not saved.is_restored]
        own = [saved for saved in unused if saved.params == len(step.tensors)]
        alike = [saved for saved in own or load.checkpoint if saved.keys == keys]
        if not alike:
            return
        default_lr = vars(step.optimizer).get("defaults", {}).get("lr")
        self.context.emit(
            FreshOptimizer(
                step=step.facts.step,
                track=step.facts.track.id,
                state_keys=sorted(keys),
                saved_lr=alike[0].lr if own else None,
                default_lr=float(default_lr) if isinstance(default_lr, float) else None,
                other_was_restored=len(unused) < len(load.checkpoint),
                scheduler_position=self._scheduler_position(step.optimizer) if own else 0.0,
                place=load.place,
            )
        )

    def _scheduler_position(self, optimizer: Any) -> float:
        alive = (scheduler for ref in self._schedulers if (scheduler := ref()) is not None)
        own = (scheduler for scheduler in alive if vars(scheduler).get("optimizer") is optimizer)
        return float(max((schedulers.position(scheduler) or 0 for scheduler in own), default=0))


def _state_of(optimizer: Any) -> dict[Any, Any]:
    states = vars(optimizer).get("state")
    return first_state(states) if isinstance(states, dict) else {}
