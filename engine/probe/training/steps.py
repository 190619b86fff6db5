"""Measures each optimizer step, and turns it into events."""

import functools
import numbers
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...records.base import Place
from ...records.loop import SkippedStep, Step
from ..compat.modes import unobserved
from ..script.frames import user_place
from ..tensors.norms import Norms, measure_norms, total
from ..tensors.readable import scalar
from ..tensors.snapshot import Snapshot
from . import bypass
from .changes import LastChanges
from .events import LiveStep, StepFacts
from .parameters import Param, Track, tensors_of
from .state import LoopState

LAYOUT_STEPS = 16  # how often a track's parameters are looked at for a move or a cast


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
    is_read: bool = False  # its gradients have been
    event: LiveStep | None = None  # stays None for a skipped step
    # On the outermost call:
    main: "StepCall | None" = None
    measured: list[int] = field(default_factory=list)  # indices of the weights in `snapshot`
    snapshot: Snapshot | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[StepCall] = []


class Steps:
    def __init__(
        self, state: LoopState, notify: Callable[..., None], changes: LastChanges | None
    ) -> None:
        self.attempts = 0  # calls that reached an optimizer, fused skips included
        self._state, self._notify, self._changes = state, notify, changes
        self._thread = _Thread()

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
        if any(call.optimizer is optimizer and not call.is_wrapper for call in calls):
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
            call.measured = [
                index
                for index, tensor in enumerate(tensors)
                if tensor.grad is not None or (has_closure and tensor.requires_grad)
            ]
            if self._changes:
                self._changes.forget(track)
            call.snapshot = Snapshot(state.readback, _pick(tensors, call.measured))
        calls.append(call)
        return call

    @unobserved
    def begin(self, call: StepCall, is_late: bool = False) -> None:
        """The gradients are final. `is_late`: the weights have been written already."""
        state, track = self._state, call.track
        call.is_read = True
        grads = [tensor.grad for tensor in call.tensors]
        active = [index for index, grad in enumerate(grads) if grad is not None]
        norms: Norms = []
        # GradScaler leaves unscaling and skipping to a fused optimizer, through two attributes.
        own = vars(call.optimizer)
        names = [n for n in ("found_inf", "grad_scale") if isinstance(own.get(n), Tensor)]
        handed: list[float] = []
        if names:
            state.readback.numbers([own[name] for name in names], handed.extend)
        measure_norms(state.readback, _pick(grads, active), norms.extend)
        if call.is_main or names:
            state.readback.flush()
        from_scaler = dict(zip(names, handed, strict=True))
        if from_scaler.get("found_inf"):
            if call.is_main:
                self.skip(track)
            return
        if scale := from_scaler.get("grad_scale"):
            norms = [norm and norm / scale for norm in norms]
        inputs, step = None, state.clock.step
        if call.is_main:
            elements = sum(map(Tensor.numel, _pick(call.tensors, active)))
            for income in (state.income, track.income):
                income.add_step(len(active), elements)
            given = dict(zip(active, norms, strict=True))
            inputs = state.accumulator.settle(track, step, call.params, call.tensors, given)
        call.event = LiveStep(
            optimizer=call.optimizer,
            track=track,
            step=step,
            track_step=track.steps,
            place=call.place,
            params=call.params,
            tensors=call.tensors,
            active=active,
            active_params=_pick(call.params, active),
            grad_norms=norms,
            grad_scale=scale,
            inputs=inputs,
        )
        if not is_late:
            self._notify("step_began", call.event)

    @unobserved
    def skip(self, track: Track) -> None:
        """GradScaler found an overflow."""
        state = self._state
        state.readback.drain()
        state.tracks.announce(track)
        step, scale = state.clock.step, state.scaling.scale or 1.0
        state.outbox.emit(
            SkippedStep(step=step, track=track.id, loss_scale=scale, place=user_place())
        )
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
        if not (main and main.event and main.event.inputs and call.snapshot):
            return
        state, event, track = self._state, main.event, main.track
        bypass.step_ended(state, track, event.params)
        if main.closure_calls > 1:
            state.accumulator.skip(track)
        now_s = state.clock.now_s()
        fields = {
            "loss": main.event.inputs.loss,
            "loss_scale": state.scaling.scale,
            "step_s": None if track.last_step_at is None else now_s - track.last_step_at,
            "time_s": now_s,
            "lrs": self._read_setting(event.optimizer, "lr"),
            "weight_decays": self._read_setting(event.optimizer, "weight_decay"),
        }
        track.steps, track.last_step_at, track.bypassed = track.steps + 1, now_s, False
        state.clock.update_done(track)
        facts = StepFacts(
            optimizer=weakref.ref(event.optimizer),
            track=track,
            step=event.step,
            track_step=event.track_step,
            place=event.place,
            params=event.params,
            active=event.active,
            active_params=event.active_params,
            grad_norms=event.grad_norms,
            delta_norms=[],
            weight_norms=[],
        )
        sampled = [event.params[call.measured[at]].id for at in call.snapshot.sampled]
        done = functools.partial(self._report, facts, call.measured, sampled, fields)
        call.snapshot.measure(_pick(event.tensors, call.measured), done)
        if self._changes:
            self._changes.keep(track, _pick(event.params, call.measured), call.snapshot)

    def _read_setting(self, optimizer: Any, key: str) -> list[float | None]:
        """One value a group. One that is a tensor is filled in when it arrives."""
        column = [group.get(key) for group in optimizer.param_groups]
        for index, value in enumerate(column):
            if type(value) is not float:
                column[index] = float(value) if isinstance(value, numbers.Real) else None
                if (tensor := scalar(value)) is not None:
                    store = functools.partial(column.__setitem__, slice(index, index + 1))
                    self._state.readback.numbers([tensor], store)
        return column

    def _report(
        self,
        facts: StepFacts,
        measured: list[int],
        sampled: list[int],
        fields: dict[str, Any],
        deltas: list[float],
        weights: list[float],
    ) -> None:
        if deltas and (measured == facts.active or set(measured).issuperset(facts.active)):
            position = {index: at for at, index in enumerate(measured)}
            places = [position[index] for index in facts.active]
            facts.delta_norms.extend(_pick(deltas, places))
            facts.weight_norms.extend(_pick(weights, places))
        self._state.outbox.emit(
            Step(
                step=facts.step,
                track=facts.track.id,
                track_step=facts.track_step,
                grad_norm=total(facts.grad_norms),
                delta_norm=total(deltas) if facts.active or deltas else 0.0,
                weight_norm=total(weights),
                delta_estimated=bool(deltas and sampled),
                params=[param.id for param in facts.active_params],
                grad_norms=facts.grad_norms,
                delta_norms=facts.delta_norms,
                weight_norms=facts.weight_norms,
                estimated=sampled if deltas else [],
                **fields,
            )
        )
        bypass.step_measured(facts.track, facts.active_params, [*facts.weight_norms])
        self._notify("step_measured", facts)


def _pick(items: list[Any], indices: list[int]) -> list[Any]:
    return items if len(indices) == len(items) else [items[index] for index in indices]
