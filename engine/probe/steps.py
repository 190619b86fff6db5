"""Measures each optimizer step."""

from __future__ import annotations

import functools
import threading
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..records.loop import Step
from .catalog import Param
from .checks import Update
from .frames import user_place
from .internals import in_backward, is_recording
from .measure import Norms, Snapshot, readable, total
from .readback import Values
from .tracks import Track, tensors_of

if TYPE_CHECKING:
    from .session import Probe

MAX_KEPT_CHANGES = 8  # tracks whose last update the inspector can show


@dataclass(slots=True, eq=False)
class Call:
    """One `step` on the stack. That of a wrapper which is no optimizer has no `update`."""

    optimizer: Any
    update: Update | None = None
    begun: bool = False
    skipped: bool = False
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
        return any(call.update and call.update.closure_calls for call in self._thread.calls)

    def last_change(self, param: Param) -> tuple[Tensor | None, bool]:
        """Its latest update, and whether that is only a sample."""
        for params, snapshot in reversed(self._changes.values()):
            if param in params:
                index = params.index(param)
                return snapshot.change(index), index in snapshot.sampled
        return None, False

    def enter(self, optimizer: Any, has_closure: bool, wrapper: Any) -> Call | None:
        probe, calls = self._probe, self._thread.calls
        if any(call.optimizer is optimizer and call.update for call in calls) or is_recording():
            return None  # `super().step()`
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
            probe.catalog.announce(params, tensors)
            outermost = outer.main is None
            call.update = Update(call.optimizer, track, outermost, user_place(), params, tensors)
            outer.main = outer.main or call.update
        if outer is call:  # some optimizers move the weights before they call the closure
            expected = [
                readable(t) if t.grad is not None or (has_closure and t.requires_grad) else None
                for t in tensors
            ]
            call.measured = [index for index, t in enumerate(expected) if t is not None]
            self._changes.pop(track.id, None)
            call.snapshot = Snapshot([tensor for tensor in expected if tensor is not None])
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
        call.begun = bool(probe.guarded(None, self._read_gradients, call, update))
        if call.begun and not call.skipped:
            if update.outermost:  # a pause comes first: the prompt may change what the checks see
                probe.checkpoint("before-update")
            probe.guarded(None, probe.notify, "before_update", update)
            if probe.stepper.alarmed:
                probe.checkpoint("before-update")

    def _read_gradients(self, call: Call, update: Update) -> bool:
        probe = self._probe
        update.step, update.track_step = probe.clock.step, update.track.steps
        grads = [tensor.grad for tensor in update.tensors]
        active = update.active = [index for index, grad in enumerate(grads) if grad is not None]
        handed = vars(update.optimizer)  # GradScaler leaves the rest to a fused optimizer
        fused = {
            n: handed[n] for n in ("found_inf", "grad_scale") if isinstance(handed.get(n), Tensor)
        }

        def scaler_arrived(values: list[Values]) -> None:
            given = {name: float(value.sum()) for name, value in zip(fused, values, strict=True)}
            call.skipped, update.grad_scale = bool(given.get("found_inf")), given.get("grad_scale")

        def norms_arrived(norms: Norms) -> None:
            scale = update.grad_scale
            update.grad_norms = [n and n / scale for n in norms] if scale else norms

        if fused:
            probe.readback.later(list(fused.values()), scaler_arrived)
        params = [update.params[index] for index in active]
        probe.gradients.measure(params, [grads[index] for index in active], norms_arrived)
        if update.outermost or fused:
            probe.readback.flush()
        if update.outermost and call.skipped:
            probe.scaling.skip(update.track)
        elif update.outermost:
            update.settlement = probe.feeds.settle(update)
        return True

    def leave(self, call: Call, completed: bool) -> None:
        probe, calls = self._probe, self._thread.calls
        calls.remove(call)
        if not completed:
            return
        if call.update and call.begun and not call.skipped:
            probe.guarded(None, probe.notify, "after_update", call.update)
        elif call.update and call.update.outermost and not call.begun:  # it ignored the closure
            probe.enter_step(probe.clock.update_begins_step(call.update.track))
            probe.guarded(None, self._read_gradients, call, call.update)
        if call.main and call.main.settlement:
            probe.guarded(None, self._measure, call, call.main)
            if not in_backward():
                probe.checkpoint("step")

    def _measure(self, call: Call, update: Update) -> None:
        probe, track = self._probe, update.track
        now_s = probe.clock.now_s()
        step_s = None if track.last_step_at is None else now_s - track.last_step_at
        track.steps, track.last_step_at, track.bypassed = track.steps + 1, now_s, False
        probe.clock.update_done(track)
        probe.stepper.track_stepped(track)
        if update.closure_calls > 1:
            probe.feeds.skip(track)
        groups = update.optimizer.param_groups
        fields: dict[str, Any] = {"step_s": step_s, "time_s": now_s}
        fields["loss_scale"] = probe.scaling.scale
        self._read_settings(groups, fields)
        weights: Any = [readable(update.tensors[index]) for index in call.measured]
        done = functools.partial(self._report, call, update, fields)
        if call.snapshot and call.snapshot.fits(weights):
            call.snapshot.measure(probe.readback, weights, done)
            if probe.settings.await_verdicts:
                self._keep_change(track, [update.params[i] for i in call.measured], call.snapshot)
        else:
            call.measured = []
            probe.readback.then(lambda: done([], []))

    def _keep_change(self, track: Track, params: list[Param], snapshot: Snapshot) -> None:
        self._changes[track.id] = (params, snapshot)
        if len(self._changes) > MAX_KEPT_CHANGES:
            del self._changes[next(iter(self._changes))]

    def _read_settings(self, groups: list[dict[str, Any]], fields: dict[str, Any]) -> None:
        def store(column: list[float | None], index: int, values: list[Values]) -> None:
            column[index] = values[0].item()

        for name, key in (("lrs", "lr"), ("weight_decays", "weight_decay")):
            values = [group.get(key) for group in groups]
            column = fields[name] = [_number(value) for value in values]
            for index, value in enumerate(values):
                if isinstance(value, Tensor) and value.numel() == 1:
                    self._probe.readback.later([value], functools.partial(store, column, index))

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
        elif set(call.measured).issuperset(active):
            position = {index: at for at, index in enumerate(call.measured)}
            update.delta_norms = [deltas[position[index]] for index in active]
            update.weight_norms = [weights[position[index]] for index in active]
        record = Step(
            step=update.step,
            track=update.track.id,
            track_step=update.track_step,
            loss=update.settlement.loss if update.settlement else None,
            grad_norm=total(update.grad_norms),
            delta_norm=total(deltas) if active or deltas else 0.0,
            weight_norm=total(weights),
            delta_estimated=bool(sampled),
            params=[update.params[index].id for index in active],
            grad_norms=update.grad_norms,
            delta_norms=update.delta_norms,
            weight_norms=update.weight_norms,
            estimated=[update.params[index].id for index in sampled],
            **fields,
        )
        probe.emit(record)
        probe.notify("update_measured", update)
        if probe.stepper.condition:
            values = {n: getattr(record, n) for n in ("step", "loss", "grad_norm", "delta_norm")}
            probe.stepper.test_condition({**values, "lr": next(iter(record.lrs), None)})


def _number(value: Any) -> float | None:
    return float(value) if hasattr(value, "is_integer") or isinstance(value, int) else None
