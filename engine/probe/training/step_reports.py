"""Completes the facts of each optimizer step as its values arrive, and makes its record."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

from ...records.base import Place
from ...records.loop import SkippedStep, Step
from ..tensors.norms import Norms, total
from ..tensors.readable import scalar
from . import bypass
from .clipping import NormBefore
from .deltas import Deltas
from .events import StepFacts
from .parameters import Track
from .state import LoopState
from .timing import Stretch

_USUAL_SETTINGS = {float, int, type(None)}


class StepReports:
    def __init__(self, state: LoopState, notify: Callable[..., None]) -> None:
        self._state, self._notify = state, notify
        state.scaling.on_skip = self.skipped

    def gradients_arrived(
        self, facts: StepFacts, grad_ids: list[int], unclip: NormBefore | None, norms: Norms
    ) -> None:
        state, scale = self._state, facts.grad_scale
        facts.grad_norms = [norm and norm / scale for norm in norms] if scale else norms
        facts.track_step = facts.track.updates
        if not facts.is_main:
            return
        if facts.is_skipped:
            self.skipped(facts.track, facts.step, facts.place)
            return
        state.scaling.step_given(facts)
        facts.grad_norm = total(facts.grad_norms)
        if unclip:
            facts.norm_before_clip = unclip(facts)
        facts.inputs = state.accumulator.settle(
            facts.track, facts.step, facts.params, grad_ids, facts.active, facts.grad_norms
        )

    def tell_gradients(self, facts: StepFacts) -> None:
        if facts.inputs:
            self._notify("gradients_measured", facts)

    def skipped(self, track: Track, step: int, place: Place | None) -> None:
        state = self._state
        scale = state.scaling.scale_of(track)
        state.scaling.step_skipped(track)
        record = SkippedStep(step=step, track=track.id, loss_scale=scale or 1.0, place=place)
        state.outbox.emit(record)
        state.accumulator.skip(track)
        self._notify("step_skipped", track, scale)

    def count(self, facts: StepFacts, has_reevaluated: bool) -> None:
        facts.track.updates += not facts.is_skipped
        if has_reevaluated:
            self._state.accumulator.skip(facts.track)

    def read_settings(self, optimizer: Any) -> tuple[list[Any], list[Any]]:
        """Each group's learning rate and weight decay. A tensor is filled in when it arrives."""
        lrs, decays = [], []
        for group in optimizer.param_groups:
            lrs.append(group.get("lr"))
            decays.append(group.get("weight_decay"))
        if not _USUAL_SETTINGS.issuperset(map(type, lrs + decays)):
            self._convert(lrs)
            self._convert(decays)
        return lrs, decays

    def _convert(self, column: list[Any]) -> None:
        for index, value in enumerate(column):
            column[index] = float(value) if isinstance(value, numbers.Real) else None
            if (tensor := scalar(value)) is not None:
                store = functools.partial(column.__setitem__, slice(index, index + 1))
                self._state.readback.numbers([tensor], store)

    def deltas_arrived(
        self,
        facts: StepFacts,
        ids: list[int],
        time_s: float,
        step_s: float | None,
        stretch: Stretch | None,
        settings: tuple[list[Any], list[Any]],
        moved: Deltas,
    ) -> None:
        if facts.inputs is None:
            return
        state = self._state
        facts.delta_norms, facts.weight_norms = moved.of(facts.active_params)
        facts.delta_norm = total(moved.delta_norms) if ids or moved.delta_norms else 0.0
        facts.weight_norm = total(moved.weight_norms)
        record = Step(
            step=facts.step,
            track=facts.track.id,
            track_step=facts.track_step,
            loss=facts.inputs.loss,
            grad_norm=facts.grad_norm,
            delta_norm=facts.delta_norm,
            weight_norm=facts.weight_norm,
            lrs=settings[0],
            weight_decays=settings[1],
            step_s=step_s,
            time_s=time_s,
            params=ids,
            grad_norms=facts.grad_norms,
            delta_norms=facts.delta_norms,
            weight_norms=facts.weight_norms,
        )
        fields = vars(record)  # those that are left at their defaults cost nothing to send
        if stretch:
            fields.update(state.timing.seconds(stretch))
        if facts.norm_before_clip is not None:
            fields["grad_norm_before_clip"] = facts.norm_before_clip
        if (scale := state.scaling.scale_of(facts.track)) is not None:
            fields["loss_scale"] = scale
        if moved.estimated:
            fields.update(delta_estimated=True, estimated=moved.estimated)
        state.outbox.emit(record)
        bypass.step_measured(facts.track, facts.active_params, facts.weight_norms)
        self._notify("step_measured", facts)
