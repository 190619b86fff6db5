"""Measures each optimizer step, and turns it into events."""

import functools
import itertools
import numbers
import operator
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...records.base import Place
from ...records.loop import SkippedStep, Step
from ..compat.modes import in_backward, unobserved
from ..script.frames import user_place
from ..tensors.norms import Norms, measure_norms, total
from ..tensors.readable import scalar
from . import bypass
from .backwards import Backwards
from .changes import LastChanges
from .clipping import NormBefore
from .deltas import Deltas, Weighing, weighing_of
from .events import LiveBackward, LiveStep, StepFacts
from .parameters import Param, Track, gradients_of, ids_of, tensors_of, with_gradient
from .state import LoopState
from .timing import Stretch

LAYOUT_STEPS = 16  # how often a track's parameters are looked at for a move or a cast
# GradScaler leaves unscaling and skipping to a fused optimizer, through these two attributes.
_HANDED = (("found_inf", "is_skipped"), ("grad_scale", "grad_scale"))
_is_sparse = operator.attrgetter("is_sparse")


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
        changes: LastChanges | None,
    ) -> None:
        self.attempts = 0  # calls that reached an optimizer, fused skips included
        self._state, self._notify, self._backwards = state, notify, backwards
        self._changes = changes
        self._thread = _Thread()
        self._in_pass: dict[int, Weighing] = {}  # by the thread that called the pass
        state.scaling.on_skip = self._skipped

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
        state.outbox.connect()
        main = calls[0].main if calls else None
        track = main.track if main else state.tracks.of(optimizer)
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
            optimizer, track, wrapper is not None, is_main, params, tensors, user_place()
        )
        if is_main:
            (calls[0] if calls else call).main = call
        if not calls:  # some optimizers move the weights before they call the closure
            self._backwards.await_losses()
            call.weighing = self._weigh(call, has_closure)
        calls.append(call)
        return call

    def _weigh(self, call: StepCall, has_closure: bool) -> Weighing:
        """The optimizers that step inside a pass share one weighing of all that it reaches."""
        running = self._backwards.running
        if self._changes:
            self._changes.forget(call.track)
        if len(running) == 1 and in_backward():
            ((thread, backward),) = running.items()
            if thread not in self._in_pass:
                self._in_pass[thread] = Weighing([*backward.facts.params], [*backward.tensors])
            if self._in_pass[thread].admits(call.params):
                return self._in_pass[thread]
        return weighing_of(call.optimizer, call.params, call.tensors, has_closure)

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
        grads = gradients_of(call.tensors)
        active = with_gradient(grads)
        facts = StepFacts(
            weakref.ref(call.optimizer),
            track,
            state.clock.step,
            state.clock.microbatch,
            call.place,
            call.params,
            active,
            _pick(call.params, active),
            call.is_main,
        )
        attributes = vars(call.optimizer)
        for name, fact in _HANDED if "found_inf" in attributes else ():
            if isinstance(handed := attributes.get(name), Tensor):
                readback.numbers([handed], functools.partial(_store, facts, fact))
        unclip = state.clipping.before(_pick(call.tensors, active)) if call.is_main else None
        arrived = functools.partial(self._gradients_arrived, facts, list(map(id, grads)), unclip)
        grads = _pick(grads, active)
        measure_norms(readback, grads, arrived)
        is_one_of_many = state.clock.has_many_updates
        if call.is_main:
            elements = _dense_elements(grads)
            for income in (state.income, track.income):
                income.add_step(len(active), elements, is_whole=not is_one_of_many)
        call.event = LiveStep(facts, call.optimizer, call.tensors, track.steps, is_one_of_many)
        if not is_late:
            self._notify("step_began", call.event)
            readback.then(self._tell_gradients, facts)
            if state.stops_at_faults and not self._in_pass:
                readback.drain()

    def _gradients_arrived(
        self, facts: StepFacts, grad_ids: list[int], unclip: NormBefore | None, norms: Norms
    ) -> None:
        track, scale = facts.track, facts.grad_scale
        facts.grad_norms = [norm and norm / scale for norm in norms] if scale else norms
        facts.track_step = track.updates
        if facts.is_main and facts.is_skipped:
            self._skipped(track, facts.step, facts.place)
        elif facts.is_main:
            self._state.scaling.step_given(facts)
            facts.norm_before_clip = unclip(facts) if unclip else None
            given = dict(zip(facts.active, facts.grad_norms, strict=True))
            settle = self._state.accumulator.settle
            facts.inputs = settle(track, facts.step, facts.params, grad_ids, given)

    def _tell_gradients(self, facts: StepFacts) -> None:
        if facts.inputs:
            self._notify("gradients_measured", facts)

    @unobserved
    def skip(self, track: Track) -> None:
        """A scaler has found an overflow, and has not called the optimizer."""
        state = self._state
        state.tracks.announce(track)
        state.readback.then(self._skipped, track, state.clock.step, user_place())

    def _skipped(self, track: Track, step: int, place: Place | None) -> None:
        state = self._state
        scale = state.scaling.scale or 1.0
        state.scaling.step_skipped(track)
        state.outbox.emit(SkippedStep(step=step, track=track.id, loss_scale=scale, place=place))
        state.accumulator.skip(track)
        self._notify("step_skipped", track)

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
        state, event, track = self._state, main.event, main.track
        stretch = state.timing.step_ended()
        self._notify("weights_written", event)
        bypass.step_ended(state, track, main.params)
        state.readback.then(self._count, event.facts, main.closure_calls > 1)
        now_s = state.clock.now_s()
        step_s = None if track.last_step_at is None else now_s - track.last_step_at
        lrs = self._read_setting(event.optimizer, "lr")
        decays = self._read_setting(event.optimizer, "weight_decay")
        track.steps, track.last_step_at, track.bypassed = track.steps + 1, now_s, False
        state.clock.update_done(track)
        if state.unstepped and track in state.unstepped:
            state.unstepped = None
        report = functools.partial(self._report, event.facts, now_s, step_s, stretch, lrs, decays)
        call.weighing.ask(main.params, report)
        if call.weighing not in self._in_pass.values():
            call.weighing.finish(state.readback)
            state.readback.send()
        if self._changes and state.keeps_step:
            self._changes.keep(track, call.weighing.params, call.weighing.snapshot)

    def _count(self, facts: StepFacts, has_reevaluated: bool) -> None:
        facts.track.updates += not facts.is_skipped
        if has_reevaluated:
            self._state.accumulator.skip(facts.track)

    def _read_setting(self, optimizer: Any, key: str) -> list[float | None]:
        """One value a group. One that is a tensor is filled in when it arrives."""
        column = [group.get(key) for group in optimizer.param_groups]
        for index, value in enumerate(column):
            if type(value) is int:
                column[index] = float(value)
            elif type(value) is not float and value is not None:
                column[index] = float(value) if isinstance(value, numbers.Real) else None
                if (tensor := scalar(value)) is not None:
                    store = functools.partial(column.__setitem__, slice(index, index + 1))
                    self._state.readback.numbers([tensor], store)
        return column

    def _report(
        self,
        facts: StepFacts,
        time_s: float,
        step_s: float | None,
        stretch: Stretch | None,
        lrs: list[float | None],
        weight_decays: list[float | None],
        moved: Deltas,
    ) -> None:
        if facts.inputs is None:
            return
        facts.delta_norms, facts.weight_norms = moved.of(facts.active_params)
        data_s, forward_s, backward_s, optimizer_s = self._state.timing.seconds(stretch)
        self._state.outbox.emit(
            Step(
                step=facts.step,
                track=facts.track.id,
                track_step=facts.track_step,
                loss=facts.inputs.loss,
                grad_norm=total(facts.grad_norms),
                grad_norm_before_clip=facts.norm_before_clip,
                delta_norm=total(moved.delta_norms) if facts.active or moved.delta_norms else 0.0,
                weight_norm=total(moved.weight_norms),
                delta_estimated=bool(moved.estimated),
                lrs=lrs,
                weight_decays=weight_decays,
                loss_scale=self._state.scaling.scale,
                step_s=step_s,
                data_s=data_s,
                forward_s=forward_s,
                backward_s=backward_s,
                optimizer_s=optimizer_s,
                time_s=time_s,
                params=ids_of(facts.active_params),
                grad_norms=facts.grad_norms,
                delta_norms=facts.delta_norms,
                weight_norms=facts.weight_norms,
                estimated=moved.estimated,
            )
        )
        bypass.step_measured(facts.track, facts.active_params, [*facts.weight_norms])
        self._notify("step_measured", facts)


def _store(facts: StepFacts, name: str, numbers: list[float]) -> None:
    setattr(facts, name, numbers[0])


def _dense_elements(grads: list[Tensor]) -> int:
    """A step does little with the table behind a sparse gradient, however large that is."""
    return sum(map(Tensor.numel, itertools.filterfalse(_is_sparse, grads)))


def _pick(items: list[Any], indices: list[int]) -> list[Any]:
    return items if len(indices) == len(items) else [items[index] for index in indices]
