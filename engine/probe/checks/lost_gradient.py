"""Finds backwards whose gradients are cleared before anything uses them."""

from collections.abc import Sequence

from ...records.evidence import DiscardedGradient
from ..script.gradient_reads import may_read_gradients
from ..training.accumulation import PendingBackward
from ..training.check import Check
from ..training.events import BackwardFacts, StepFacts
from ..training.parameters import Track

WITHOUT_STEP = 20  # discarded backwards after which no step is waited for
RESCALING = 2e-2  # how unevenly clipping or unscaling can change half-precision norms


class _Judged:
    last_dropped: PendingBackward | None = None


class LostGradientCheck(Check):
    name = "lost-gradient"
    _latest: BackwardFacts | None = None

    def backward_measured(self, facts: BackwardFacts) -> None:
        self._latest = facts
        for track in facts.tracks:
            dropped = self.loop.dropped(track)
            if not dropped or len(dropped) % WITHOUT_STEP or dropped[-1].fed:
                continue
            judged = track.state(_Judged)
            is_new, judged.last_dropped = judged.last_dropped is not dropped[-1], dropped[-1]
            lost = _lost(dropped[-WITHOUT_STEP:-1])
            if is_new and len(lost) == WITHOUT_STEP - 1:
                self._emit(track, lost, None)

    def gradients_measured(self, step: StepFacts) -> None:
        if step.inputs and (lost := _lost(step.inputs.dropped)) and not self._mixed_by_hand(step):
            self._emit(step.track, lost, step.inputs.used)

    def _mixed_by_hand(self, step: StepFacts) -> bool:
        """Copies of earlier gradients change each tensor differently; clipping scales all alike."""
        latest = self._latest
        left = dict(zip(latest.params, latest.grad_norms, strict=True)) if latest else {}
        given = zip(step.active_params, step.grad_norms, strict=True)
        ratios = [norm / was for param, norm in given if norm and (was := left.get(param))]
        return bool(ratios) and max(ratios) > (1 + RESCALING) * min(ratios)

    def _emit(
        self, track: Track, lost: list[PendingBackward], used: list[PendingBackward] | None
    ) -> None:
        first = lost[0]
        cleared_at = next(filter(None, (backward.cleared_at for backward in lost)), None)
        self.context.emit(
            DiscardedGradient(
                step=first.step,
                track=track.id,
                track_step=track.steps,
                count=len(lost),
                used=None if used is None else len(used),
                params=[param.id for param in track.params if param.id in (first.params or ())],
                same_site=any(backward.place == first.place for backward in used or ()),
                inspected=any(backward.was_clipped for backward in lost),
                may_be_read=may_read_gradients(first.place, cleared_at),
                reaches_inputs=all(backward.reaches_inputs for backward in lost),
                place=first.place,
                cleared_at=cleared_at,
            )
        )


def _lost(dropped: Sequence[PendingBackward]) -> list[PendingBackward]:
    if any(backward.is_spoilt for backward in dropped):  # skipped, and with good reason
        return []
    unused = (b for b in dropped if not (b.fed or b.waiting or b.reevaluation))
    return [backward for backward in unused if backward.moved_weights is False]
