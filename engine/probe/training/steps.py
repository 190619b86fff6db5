"""Measures each optimizer step."""

from __future__ import annotations

import functools
import numbers
import threading
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...records.loop import Step
from ..compat.state import is_recording
from ..script.frames import user_place
from ..tensors.norms import Norms, measure_norms, total
from ..tensors.snapshot import Snapshot, take_snapshot
from .catalog import Param
from .check import Update
from .tracks import Track, tensors_of

if TYPE_CHECKING:
    from ..cruise import Cruise
    from ..session import Probe

LAYOUT_STEPS = 16  # how often a track's parameters are looked at for a move or a cast
# On the CPU, a pass over large weights is a twentieth of a step. While the gradients are calm it is
# made on the first steps and every so many; a bad weight that the sample misses reaches the loss.
THOROUGH_STEPS = 8
CALM_GRADIENT_NORM = 1e6
MAX_KEPT_CHANGES = 8  # tracks whose last update the inspector can show


@dataclass(slots=True, eq=False)
class Call:
    """One `step` on the stack. That of a wrapper which is no optimizer has no `update`."""

    optimizer: Any
    update: Update | None = None
    begun: bool = False
    skipped: bool = False
    cruise: Cruise | None = None  # if that has taken it
    # On the outermost call:
    main: Update | None = None  # the first update that is part of it
    measured: list[int] = field(default_factory=list)  # indices of the weights in `snapshot`
    snapshot: Snapshot | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] = []


class Updates:
    def __init__(self, probe: Probe) -> None:
        self.attempts = 0  # calls that reached an optimizer, fused skips included
        self._probe = probe
        self._thread = _Thread()
        self._changes: dict[int, tuple[list[Param], Snapshot]] = {}

    @property
    def is_reevaluating(self) -> bool:
        calls = self._thread.calls
        return bool(calls) and any(call.update and call.update.closure_calls for call in calls)

    def last_change(self, param: Param) -> tuple[Tensor | None, bool]:
        """Its latest update, and whether that is only a sample."""
        for params, snapshot in reversed(self._changes.values()):
            if param in params:
                index = params.index(param)
                return snapshot.change(index), index in snapshot.sampled
        return None, False

    def enter(self, optimizer: Any, has_closure: bool, wrapper: Any) -> Call | None:
        probe, calls = self._probe, self._thread.calls
        if (cruise := probe.cruise) is not None:
            if cruise.is_updating:
                return None
            plain = not (has_closure or wrapper or calls) and cruise.thread == threading.get_ident()
            if plain and probe.guarded(cruise.owner, cruise.begin_update, optimizer):
                self.attempts += 1
                return Call(optimizer, cruise=cruise)
            probe.end_cruise()
        if calls and any(call.optimizer is optimizer and call.update for call in calls):
            return None  # `super().step()`
        if is_recording():
            return None
        call = Call(optimizer)
        if not probe.guarded(None, self._open, call, has_closure, wrapper):
            return None
        if call.update and not has_closure:
            self._begin(call)
        calls.append(call)
        return call

    def _open(self, call: Call, has_closure: bool, wrapper: Any) -> bool:
        probe, calls = self._probe, self._thread.calls
        probe.connect()
        outer = calls[0] if calls else call
        track = outer.main.track if outer.main else probe.tracks.of(call.optimizer)
        probe.tracks.announce(track)
        tensors = tensors_of(call.optimizer.param_groups)
        if wrapper is not None:
            track.wrapper = weakref.ref(wrapper)
        else:
            self.attempts += 1
            own = track.optimizer() is call.optimizer
            params = track.params if own else probe.catalog.resolve(tensors)
            if not own or track.steps % LAYOUT_STEPS == 0:
                probe.catalog.announce(params, tensors)
            outermost = outer.main is None
            call.update = Update(call.optimizer, track, outermost, user_place(), params, tensors)
            outer.main = outer.main or call.update
        if outer is call:  # some optimizers move the weights before they call the closure
            call.measured = [
                index
                for index, tensor in enumerate(tensors)
                if tensor.grad is not None or (has_closure and tensor.requires_grad)
            ]
            self._changes.pop(track.id, None)
            call.snapshot = take_snapshot(probe.readback, _pick(tensors, call.measured))
        return True

    def closure_returned(self, call: Call) -> None:
        if call.update:
            call.update.closure_calls += 1
            if call.update.closure_calls == 1:
                self._begin(call)

    def _begin(self, call: Call) -> None:
        probe, update = self._probe, call.update
        if update is None:
            return
        if update.outermost:
            probe.enter_step(probe.clock.update_begins_step(update.track))
        call.begun = bool(probe.guarded(None, self._prepare, call, update))
        if probe.stepper.alarmed or probe.stepper.condition:
            probe.checkpoint("before-update")

    def _prepare(self, call: Call, update: Update) -> bool:
        self._read_gradients(call, update)
        if not call.skipped:
            self._probe.notify("before_update", update)
        return True

    def _read_gradients(self, call: Call, update: Update) -> None:
        probe = self._probe
        update.step, update.track_step = probe.clock.step, update.track.steps
        grads = [tensor.grad for tensor in update.tensors]
        active = update.active = [index for index, grad in enumerate(grads) if grad is not None]

        def norms_arrived(norms: Norms) -> None:
            scale = update.grad_scale
            update.grad_norms = [n and n / scale for n in norms] if scale else norms

        fused = "found_inf" in vars(update.optimizer)
        if fused:
            self._read_scaler(call, update)
        update.active_params = _pick(update.params, active)
        probe.gradients.measure(update.active_params, _pick(grads, active), norms_arrived)
        if update.outermost or fused:
            probe.readback.flush()
        if update.outermost and call.skipped:
            probe.scaling.skip(update.track)
        elif update.outermost:
            update.settlement = probe.feeds.settle(update)

    def _read_scaler(self, call: Call, update: Update) -> None:
        """GradScaler leaves unscaling and skipping to a fused optimizer."""
        handed = {name: vars(update.optimizer).get(name) for name in ("found_inf", "grad_scale")}
        scalars = {name: value for name, value in handed.items() if isinstance(value, Tensor)}

        def arrived(values: list[float]) -> None:
            given = dict(zip(scalars, values, strict=True))
            call.skipped, update.grad_scale = bool(given.get("found_inf")), given.get("grad_scale")

        self._probe.readback.numbers(list(scalars.values()), arrived)

    def leave(self, call: Call, completed: bool) -> None:
        probe, calls = self._probe, self._thread.calls
        if call.cruise and completed:
            probe.guarded(call.cruise.owner, call.cruise.end_update, call.optimizer)
            probe.checkpoint("step")
            return
        if call.cruise:
            probe.end_cruise()
            return
        calls.remove(call)
        if not completed:
            return
        if call.update and call.update.outermost and not call.begun:  # it ignored the closure
            probe.enter_step(probe.clock.update_begins_step(call.update.track))
            probe.guarded(None, self._read_gradients, call, call.update)
        probe.guarded(None, self._close, call)
        if call.main:
            probe.checkpoint("step")

    def _close(self, call: Call) -> None:
        if call.update and call.begun and not call.skipped:
            self._probe.notify("after_update", call.update)
        if call.main and call.main.settlement and call.snapshot:
            self._measure(call, call.main, call.snapshot)

    def count_step(self, track: Track, optimizer: Any) -> dict[str, Any]:
        """The fields of its record that are no measurement."""
        probe = self._probe
        now_s = probe.clock.now_s()
        track.step_s = None if track.last_step_at is None else now_s - track.last_step_at
        track.steps, track.last_step_at, track.bypassed = track.steps + 1, now_s, False
        probe.clock.update_done(track)
        probe.stepper.track_stepped(track)
        fields = {"step_s": track.step_s, "time_s": now_s, "loss_scale": probe.scaling.scale}
        self._read_settings(optimizer.param_groups, fields)
        return fields

    def _measure(self, call: Call, update: Update, snapshot: Snapshot) -> None:
        if update.closure_calls > 1:
            self._probe.feeds.skip(update.track)
        fields = self.count_step(update.track, update.optimizer)
        done = functools.partial(self._report, call, update, fields)
        calm = (total(update.grad_norms) or 0.0) < CALM_GRADIENT_NORM
        due = update.track_step < THOROUGH_STEPS or update.track_step % THOROUGH_STEPS == 0
        snapshot.measure(_pick(update.tensors, call.measured), done, thorough=due or not calm)
        self.keep_change(update.track, _pick(update.params, call.measured), snapshot)

    def take_over(self, update: Update) -> None:
        """From a cruise, whose step has left a weight too large for a quick norm, or not finite."""

        def arrived(norms: Any) -> None:
            update.weight_norms = norms
            self._probe.notify("update_measured", update)

        measure_norms(self._probe.readback, update.tensors, arrived)

    def keep_change(self, track: Track, params: list[Param], snapshot: Snapshot) -> None:
        if self._probe.settings.await_verdicts:  # or else nobody can ask
            self._changes[track.id] = (params, snapshot)
            if len(self._changes) > MAX_KEPT_CHANGES:
                del self._changes[next(iter(self._changes))]

    def _read_settings(self, groups: list[dict[str, Any]], fields: dict[str, Any]) -> None:
        for name, key in (("lrs", "lr"), ("weight_decays", "weight_decay")):
            column = fields[name] = [group.get(key) for group in groups]
            for index, value in enumerate(column):
                if type(value) is not float:
                    column[index] = float(value) if isinstance(value, numbers.Real) else None
                    if isinstance(value, Tensor) and value.numel() == 1:
                        store = functools.partial(column.__setitem__, slice(index, index + 1))
                        self._probe.readback.numbers([value], store)

    def _report(
        self,
        call: Call,
        update: Update,
        fields: dict[str, Any],
        deltas: list[float],
        weights: list[float],
    ) -> None:
        probe, active = self._probe, update.active
        sampled = (
            [call.measured[at] for at in call.snapshot.sampled] if deltas and call.snapshot else []
        )
        if call.measured == active:
            update.delta_norms, update.weight_norms = deltas, weights
        elif deltas and set(call.measured).issuperset(active):
            position = {index: at for at, index in enumerate(call.measured)}
            update.delta_norms = [deltas[position[index]] for index in active]
            update.weight_norms = [weights[position[index]] for index in active]
        update.estimated = [update.params[index] for index in sampled]
        record = Step(
            step=update.step,
            track=update.track.id,
            track_step=update.track_step,
            loss=update.settlement.loss if update.settlement else None,
            grad_norm=total(update.grad_norms),
            delta_norm=total(deltas) if active or deltas else 0.0,
            weight_norm=total(weights),
            delta_estimated=bool(sampled),
            params=[param.id for param in update.active_params],
            grad_norms=update.grad_norms,
            delta_norms=update.delta_norms,
            weight_norms=update.weight_norms,
            estimated=[param.id for param in update.estimated],
            **fields,
        )
        probe.emit(record)
        probe.notify("update_measured", update)
        if probe.stepper.condition:
            values = {n: getattr(record, n) for n in ("step", "loss", "grad_norm", "delta_norm")}
            probe.stepper.test_condition({**values, "lr": next(iter(record.lrs), None)})


def _pick(items: list[Any], indices: list[int]) -> list[Any]:
    return items if len(indices) == len(items) else [items[index] for index in indices]
