"""Measures each optimizer step, and turns it into events."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...records.base import Place
from ..compat.modes import in_backward, unobserved
from ..script.frames import PlaceFinder, user_place
from ..tensors.norms import measure_norms
from . import bypass
from .active import active_of
from .backwards import Backwards
from .changes import LastChanges
from .deltas import Weighing, weighing_for_closure, weighing_of
from .events import LiveBackward, LiveStep, StepFacts
from .parameters import Param, Track, tensors_of
from .state import LoopState
from .step_reports import StepReports

LAYOUT_STEPS = 16  # how often a track's parameters are looked at for a move or a cast
# GradScaler leaves unscaling and skipping to a fused optimizer, through these two attributes.
_HANDED = (("found_inf", "is_skipped"), ("grad_scale", "grad_scale"))
_requires_grad = operator.attrgetter("requires_grad")


@dataclass(slots=True, eq=False)
class StepCall:
    """One `step` on the stack. A wrapper's counts too, though it has no event of its own."""

    optimizer: Any
    track: Track
    is_wrapper: bool
    is_main: bool  # it is the first real optimizer in the outermost call
    params: list[Param]
    tensors: list[Tensor]
    place: Place | None
    closure_calls: int = 0
    event: LiveStep | None = None  # once its gradients have been read
    ids: list[int] | None = None  # of the parameters that had one
    # On the outermost call:
    main: "StepCall | None" = None
    weighing: Weighing | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[StepCall] = []


class Steps:
    def __init__(
        self,
        state: LoopState,
        notify: Callable[..., None],
        backwards: Backwards,
        changes: LastChanges,
    ) -> None:
        self.attempts = 0  # calls that reached an optimizer, fused skips included
        self._state, self._notify, self._backwards = state, notify, backwards
        self._changes = changes
        self._thread = _Thread()
        self._in_pass: dict[int, Weighing] = {}  # by the thread that called the pass
        self._reports, self._find_place = StepReports(state, notify), PlaceFinder().find

    @property
    def is_reevaluating(self) -> bool:
        """A closure is running that this step has called before."""
        calls = self._thread.calls
        return bool(calls) and any(call.closure_calls for call in calls)

    def running(self, call_id: int) -> StepCall | None:
        return next((call for call in self._thread.calls if id(call) == call_id), None)

    @unobserved
    def open(self, optimizer: Any, has_closure: bool, wrapper: Any) -> StepCall | None:
        """`wrapper` is what is being stepped, if that only holds the optimizer."""
        state, calls = self._state, self._thread.calls
        if calls and any(call.optimizer is optimizer and not call.is_wrapper for call in calls):
            return None  # `super().step()`
        main = calls[0].main if calls else None
        track = main.track if main else state.tracks.of(optimizer)
        if not track.announced:
            state.outbox.connect()
            state.tracks.announce(track)
        tensors, params = tensors_of(optimizer.param_groups), track.params
        if wrapper is not None:
            track.wrapper = weakref.ref(wrapper)
        else:
            self.attempts += 1
            is_own = track.optimizer() is optimizer
            params = params if is_own else state.catalog.resolve(tensors)
            if not is_own or track.steps % LAYOUT_STEPS == 0:
                state.catalog.announce(params, tensors)
        is_main = wrapper is None and main is None
        call = StepCall(
            optimizer, track, wrapper is not None, is_main, params, tensors, self._find_place()
        )
        if is_main:
            (calls[0] if calls else call).main = call
        if not calls:
            self._backwards.await_losses()
            self._changes.forget(track)
            call.weighing = self._shared_weighing(params) if self._backwards.running else None
            if call.weighing is None and (has_closure or wrapper is not None):
                call.weighing = self._weigh_early(call, has_closure)
        calls.append(call)
        return call

    def _shared_weighing(self, params: list[Param]) -> Weighing | None:
        """The optimizers that step inside a pass share one weighing of all that it reaches."""
        running = self._backwards.running
        if len(running) > 1 or not in_backward():
            return None
        ((thread, backward),) = running.items()
        if thread not in self._in_pass:
            self._in_pass[thread] = Weighing([*backward.facts.params], [*backward.tensors])
        weighing = self._in_pass[thread]
        return weighing if weighing.admits(params) else None

    def _weigh_early(self, call: StepCall, has_closure: bool) -> Weighing:
        """Some optimizers move the weights before they call their closure or an inner one."""
        if has_closure:
            return weighing_for_closure(call.params, call.tensors)
        active, _ = active_of(call.track, call.params, call.tensors)
        return weighing_of(call.optimizer, active.params, active.pick(call.tensors))

    def pass_ended(self, backward: LiveBackward) -> bool:
        """True if an optimizer has stepped inside it."""
        weighing = self._in_pass.pop(backward.thread, None)
        if weighing:
            self._finish_shared(weighing)
        return weighing is not None

    @unobserved
    def _finish_shared(self, weighing: Weighing) -> None:
        weighing.finish(self._state.readback)

    @unobserved
    def begin(self, call: StepCall, is_late: bool = False) -> None:
        """The gradients are final. `is_late`: the weights have been written already."""
        state, track, readback = self._state, call.track, self._state.readback
        clock, optimizer = state.clock, call.optimizer
        active, grads = active_of(track, call.params, call.tensors)
        tensors, call.ids = active.pick(call.tensors), active.ids
        if call.main is call and call.weighing is None:
            call.weighing = weighing_of(optimizer, active.params, tensors)
        facts = StepFacts(
            weakref.ref(optimizer),
            track,
            clock.step,
            clock.microbatch,
            call.place,
            call.params,
            active.indices,
            active.params,
            call.is_main,
            list(map(_requires_grad, call.tensors)),
            state.called_modules(),
        )
        if "found_inf" in vars(optimizer):
            self._read_handed(optimizer, facts)
        is_one_of_many, unclip = clock.has_many_updates, None
        if call.is_main:
            unclip = state.clipping.before(tensors)
            state.income.add_step(len(tensors), active.elements, not is_one_of_many)
            track.income.add(state.income.latest)
        grad_ids = list(map(id, grads))
        arrived = functools.partial(self._reports.gradients_arrived, facts, grad_ids, unclip)
        measure_norms(readback, active.pick(grads), arrived)
        event = call.event = LiveStep(facts, optimizer, call.tensors, track.steps, is_one_of_many)
        if not is_late:
            if not track.steps and call.is_main:
                self._notify("track_began", event)
            self._notify("step_began", event)
            readback.then(self._reports.tell_gradients, facts)
            if state.stops_at_faults and not self._in_pass:
                readback.drain()

    def _read_handed(self, optimizer: Any, facts: StepFacts) -> None:
        for name, fact in _HANDED:
            if isinstance(handed := vars(optimizer).get(name), Tensor):
                self._state.readback.numbers([handed], functools.partial(_store, facts, fact))

    @unobserved
    def skip(self, track: Track) -> None:
        """A scaler has found an overflow, and has not called the optimizer."""
        state = self._state
        state.tracks.announce(track)
        state.readback.then(self._reports.skipped, track, state.clock.step, user_place())

    def leave(self, call: StepCall) -> StepCall | None:
        """Takes it off the stack, whether it completed or not. Returns its main call, if any."""
        self._thread.calls.remove(call)
        main, call.main = call.main, None  # a cycle would keep the weights until a collection
        return main

    @unobserved
    def end(self, call: StepCall, main: StepCall | None, is_late: bool) -> None:
        if call.event and not is_late:
            self._notify("step_ended", call.event)
        if not (main and main.event and call.weighing):
            return
        state, reports, weighing = self._state, self._reports, call.weighing
        event, track = main.event, main.track
        stretch = state.timing.step_ended()
        self._notify("weights_written", event)
        if track.steps % bypass.RETIRED_AFTER == 0:
            bypass.look_for_rivals(state, track, main.params)
        state.readback.then(reports.count, event.facts, main.closure_calls > 1)
        now_s = state.clock.now_s()
        step_s = None if track.last_step_at is None else now_s - track.last_step_at
        settings = reports.read_settings(event.optimizer)
        track.steps, track.last_step_at, track.bypassed = track.steps + 1, now_s, False
        state.clock.update_done(track)
        if state.unstepped and track in state.unstepped:
            state.unstepped = None
        known = event.facts, main.ids or [], now_s, step_s, stretch, settings
        weighing.ask(main.params, functools.partial(reports.deltas_arrived, *known))
        if not weighing.is_shared:
            weighing.finish(state.readback)
            state.readback.send()
        if state.keeps_step:
            self._changes.keep(track, weighing.params, weighing.snapshot)


def _store(facts: StepFacts, name: str, numbers: list[float]) -> None:
    setattr(facts, name, numbers[0])
