"""Finds backwards whose gradients are cleared or overwritten before anything uses them."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from ....records.evidence import DiscardedGradient
from ...script.gradient_reads import copy_of_gradients, may_read_gradients
from ...training.accumulation import PendingBackward
from ...training.check import Check
from ...training.context import Context
from ...training.events import BackwardFacts, StepFacts
from ...training.parameters import Param, Track
from . import shares

WITHOUT_STEP = 20  # discarded backwards after which no step is waited for
CLIPPING = 4  # times the usual rounding: gradients that are clipped and unscaled round repeatedly
RECENT_BACKWARDS = 64  # whose norms are kept


@dataclass(slots=True)
class _Judged:
    last_dropped: PendingBackward | None = None
    copied: set[Param] = field(default_factory=set)  # seemed overwritten in the last step


class LostGradientCheck(Check):
    name = "lost-gradient"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._recent: deque[BackwardFacts] = deque(maxlen=RECENT_BACKWARDS)

    def backward_measured(self, facts: BackwardFacts) -> None:
        recent = self._recent
        while recent and recent[0].pending.fed and not recent[0].pending.waiting:
            recent.popleft()  # every step that could use it is over
        recent.append(facts)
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
        inputs = step.inputs
        if inputs is None or (len(inputs.used) < 2 and not inputs.dropped):
            return
        own = {*inputs.used, *inputs.dropped}
        backwards = [facts for facts in self._recent if facts.pending in own]
        lost = _lost(inputs.dropped)
        if lost and not self._mixed_by_hand(step, backwards, lost[0]):
            self._emit(step.track, lost, inputs.used)
        elif len(backwards) > 1 and all(_is_taken_away(b, step, backwards[0]) for b in backwards):
            self._look_for_overwriting(step, backwards, len(own))

    def _mixed_by_hand(
        self, step: StepFacts, backwards: list[BackwardFacts], lost: PendingBackward
    ) -> bool:
        """Copies of the earlier gradients may have been added to the last one's."""
        given, last = shares.norms_of(step), shares.norms_of(self._recent[-1])
        if shares.unevenness(given, last) > CLIPPING * shares.rounding(last):
            return True
        others = [shares.norms_of(b) for b in backwards if b is not self._recent[-1]]
        if not others or shares.is_multiple(given, last, others):
            return False
        # One tensor's norm, or those of equal microbatches, say nothing unless they are unchanged.
        is_unchanged = all(
            math.isclose(norm, last.get(param, norm), rel_tol=shares.SAME_NORM)
            for param, norm in given.items()
        )
        is_clear = is_unchanged and others[0] != last
        return not is_clear and may_read_gradients(lost.place, lost.cleared_at)

    def _look_for_overwriting(
        self, step: StepFacts, backwards: list[BackwardFacts], microbatches: int
    ) -> None:
        """The script takes each microbatch's gradients out of `.grad`, to add them up itself."""
        given, norms = shares.norms_of(step), list(map(shares.norms_of, backwards))
        judged = step.track.state(_Judged)
        copied_before, judged.copied = judged.copied, set()
        for kept, others in ((norms[-1], norms[:-1]), (norms[0], norms[1:])):
            if shares.is_multiple(given, kept, others):
                params = list(given)
            else:
                params = shares.copied(given, kept, others)
                judged.copied.update(params)
                if len(params) < len(given):  # one of many may agree by chance, but not twice
                    params = [param for param in params if param in copied_before]
            if params:
                first = backwards[0]
                self.context.emit(
                    DiscardedGradient(
                        step=first.step,
                        track=step.track.id,
                        track_step=step.track_step,
                        count=microbatches - 1,
                        used=1,
                        params=[param.id for param in params],
                        same_site=True,
                        inspected=False,
                        may_be_read=True,
                        reaches_inputs=False,
                        place=first.place,
                        cleared_at=copy_of_gradients(first.place),
                        kept="last" if kept is norms[-1] else "first",
                    )
                )
                return

    def _emit(
        self, track: Track, lost: list[PendingBackward], used: list[PendingBackward] | None
    ) -> None:
        first = lost[0]
        cleared_at = next(filter(None, (backward.cleared_at for backward in lost)), None)
        self.context.emit(
            DiscardedGradient(
                step=first.step,
                track=track.id,
                track_step=track.updates,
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


def _is_taken_away(backward: BackwardFacts, step: StepFacts, first: BackwardFacts) -> bool:
    """It is an ordinary microbatch of this step alone, yet found `.grad` empty."""
    pending = backward.pending
    if any(backward.held_norms or ()) or backward.place != first.place:
        return False
    if pending.is_spoilt or pending.reevaluation or pending.reaches_inputs:
        return False
    return pending.moved_weights is False and all(track is step.track for track in pending.fed)
