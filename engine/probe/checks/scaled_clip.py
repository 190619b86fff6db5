"""Finds gradients that were clipped while the loss scale was still on them."""

import math
import weakref
from dataclasses import dataclass

from ...records.evidence import ScaledClip
from ..tensors.norms import total
from ..training.check import Check
from ..training.context import Context
from ..training.events import BackwardFacts, Clip, LoopCall, ScaleRead, StepFacts
from ..training.parameters import Track

SHRUNK = 0.99  # a clip that leaves more of the norm than this did nothing


@dataclass(slots=True)
class _SinceStep:
    """What has happened to one track's scaled gradients since its last step."""

    latest: BackwardFacts | None = None
    clip: Clip | None = None
    scale_was_read: bool = False  # before that clip


class ScaledClipCheck(Check):
    name = "scaled-clip"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._scaled: weakref.WeakSet[Track] = weakref.WeakSet()  # those that await a step
        self._scale_was_read = False
        context.ignore("gradients_measured")  # until there is a scale

    def backward_measured(self, facts: BackwardFacts) -> None:
        if facts.scale:
            self.context.ignore()
            for track in facts.tracks:
                self._scaled.add(track)
                track.state(_SinceStep).latest = facts

    def loop_call(self, call: LoopCall) -> None:
        if isinstance(call, ScaleRead):
            self._scale_was_read = True

    def clipped(self, clip: Clip) -> None:
        if clip.limit is not None:
            unscaled = self.loop.unscaled_tracks()
            kept = Clip(clip.limit, clip.place)  # its tensors would keep a deleted model alive
            self.context.later(self._clipped, kept, unscaled, self._scale_was_read)

    def _clipped(self, clip: Clip, unscaled: set[Track], scale_was_read: bool) -> None:
        """A clip's parameters are not known, so the tracks are told apart later, by its effect."""
        for track in self._scaled or ():  # even an empty WeakSet is slow to go through
            since = track.state(_SinceStep)
            # If it has been unscaled, then an earlier clip was for another optimizer.
            since.clip = None if track in unscaled else clip
            since.scale_was_read = scale_was_read

    def step_skipped(self, track: Track, scale: float | None) -> None:
        self._start_over(track)

    def _start_over(self, track: Track) -> None:
        self._scaled.discard(track)
        track.state(_SinceStep).clip = None

    def gradients_measured(self, step: StepFacts) -> None:
        scale = step.track.loss_scale
        if not scale:
            return
        since = step.track.state(_SinceStep)
        clip, latest = since.clip, since.latest
        self._start_over(step.track)
        if not (clip and latest):
            return
        left = dict(zip(latest.params, latest.grad_norms, strict=False))
        given = zip(step.active_params, step.grad_norms, strict=False)
        pairs = [(left[param], norm) for param, norm in given if param in left]
        before, after = total(a for a, _ in pairs), total(b for _, b in pairs)
        # Only GradScaler is seen to unscale. Elsewhere it must show in the norm that is left.
        most = math.inf if latest.by_grad_scaler else (clip.limit or 0) / scale / SHRUNK
        if before and after is not None and after < min(SHRUNK * before, most):
            self.context.emit(
                ScaledClip(
                    step=step.step,
                    track=step.track.id,
                    limit=float(clip.limit or 0),
                    loss_scale=scale,
                    scale_was_read=since.scale_was_read,
                    norm_before=before,
                    norm_after=after,
                    place=clip.place,
                )
            )
