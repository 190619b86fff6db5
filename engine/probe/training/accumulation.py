"""Works out which backwards feed which optimizer steps, in its turn as the norms arrive."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...records.base import Place
from ..tensors.norms import Norms
from .parameters import Param, Track

MAX_PENDING = 4096  # backwards waiting for one step; the oldest are then merged


@dataclass(eq=False)
class PendingBackward:
    """What remains of a backward until its gradients are used or cleared."""

    step: int
    loss: float | None
    place: Place | None
    reevaluation: bool  # in a closure that this step has called before
    reaches_inputs: bool  # some leaf is no parameter
    tracks: list[Track] = field(default_factory=list)
    waiting: int = 0  # the tracks that may yet use it
    params: set[int] | None = None  # those left with a gradient other than zero, once known
    fed: list[Track] = field(default_factory=list)
    was_clipped: bool = False
    clip_limit: float | None = None
    cleared_at: Place | None = None  # the first `zero_grad` after it, if no step came before that
    is_spoilt: bool = False  # by a NaN or an error, so the script is right to drop it
    moved_weights: bool | None = False  # with no step, before the next backward; None if unknown


@dataclass(slots=True)
class Accumulation:
    """One track's backwards since its last step."""

    pending: list[PendingBackward] = field(default_factory=list)
    dropped: list[PendingBackward] = field(default_factory=list)  # their gradients were cleared
    left: tuple[list[Param], list[int]] = ([], [])  # the ids of the last one's `.grad` objects
    has_dropped: bool = False  # ever, before another backward

    def take(self) -> tuple[list[PendingBackward], list[PendingBackward]]:
        pending, dropped = self.pending, self.dropped
        self.pending, self.dropped = [], []
        for backward in pending:
            backward.waiting -= 1
        return pending, dropped


class StepInputs(NamedTuple):
    """The backwards since a track's last step."""

    used: list[PendingBackward]
    dropped: list[PendingBackward]
    replaced: bool  # the gradients are not the tensors that the backwards left
    loss: float | None  # the sum of the used ones', without a closure's later evaluations


def dropped_from(track: Track) -> list[PendingBackward]:
    return track.state(Accumulation).dropped


class Accumulator:
    def __init__(self) -> None:
        self._loose: list[PendingBackward] = []  # the latest step's that reached no track

    def open(
        self,
        backward: PendingBackward,
        tracks: list[Track],
        params: list[Param],
        held_norms: Norms | None,
    ) -> None:
        """`held_norms` are those of the gradients that it is about to add to."""
        backward.tracks, backward.waiting = tracks, len(tracks)
        for track in tracks:
            accumulation = track.state(Accumulation)
            if accumulation.pending:
                _drop_cleared(track, params, held_norms or [None] * len(params))
                _append(accumulation.pending, backward)
            else:
                accumulation.pending.append(backward)
        if not tracks:
            if self._loose and self._loose[-1].step != backward.step:
                self._loose.clear()
            _append(self._loose, backward)

    def extend(self, backward: PendingBackward, tracks: list[Track]) -> None:
        known = set(backward.tracks)
        for track in tracks:
            if track not in known:
                backward.tracks.append(track)
                backward.waiting += 1
                _append(track.state(Accumulation).pending, backward)

    def cancel(self, backward: PendingBackward) -> None:
        """It raised, as on running out of memory: it feeds no step, and is not lost."""
        backward.waiting = 0
        for waiting in (self._loose, *(t.state(Accumulation).pending for t in backward.tracks)):
            if backward in waiting:
                waiting.remove(backward)
        self.give_up(backward.tracks)

    def give_up(self, tracks: Sequence[Track]) -> None:
        """A script that recovers from an error is right to drop the step's earlier microbatches."""
        for track in tracks:
            for backward in track.state(Accumulation).pending:
                backward.is_spoilt = True

    def note_gradients(self, tracks: list[Track], params: list[Param], grad_ids: list[int]) -> None:
        left = (params, grad_ids)
        for track in tracks:
            track.state(Accumulation).left = left

    def settle(
        self,
        track: Track,
        step: int,
        params: list[Param],
        grad_ids: list[int],
        active: list[int],
        norms: Norms,
    ) -> StepInputs:
        """`norms` are those of the gradients that the step is given, at the `active` indices."""
        accumulation = track.state(Accumulation)
        pending, dropped = accumulation.take()
        if len(pending) == 1 and not dropped:
            (only,) = pending
            is_whole = len(norms) == len(params) and all(norms)
            if is_whole or (norms and norms[0] and params[active[0]].id in (only.params or ())):
                only.fed.append(track)  # the usual step
                return StepInputs(pending, dropped, False, None if only.reevaluation else only.loss)
        given = {params[index].id for index, norm in zip(active, norms, strict=True) if norm != 0}
        held = {param.id for param in params}
        used: list[PendingBackward] = []
        has_its_own = bool(pending) and pending[-1].tracks == [track]
        for backward in pending:
            reached = backward.params or set()
            if not held.isdisjoint(reached):
                is_used = not given.isdisjoint(reached)  # or else it was cleared
            else:  # it left only zeros, as a generator's does while its adversarial term is off
                is_used = not (has_its_own and backward.fed)
            (used if is_used else dropped).append(backward)
        left = dict(zip(*accumulation.left, strict=False)) if dropped else {}
        replaced = any(
            grad_id != left[param]
            for param, grad_id in zip(params, grad_ids, strict=True)
            if param in left and param.id in given
        )
        if replaced:  # assigned by hand, from copies of what was cleared
            used, dropped = [*(backward for backward in dropped if not backward.fed), *used], []
        if given and not used:
            used = [backward for backward in self._loose if backward.step == step]
        for backward in used:
            backward.fed.append(track)
        losses = [b.loss for b in used if not b.reevaluation and b.loss is not None]
        return StepInputs(used, dropped, replaced, sum(losses) if losses else None)

    def skip(self, track: Track) -> None:
        """Forgets the backwards of a skipped step, or of a closure's later evaluations."""
        for backward in track.state(Accumulation).take()[0]:
            backward.fed.append(track)


def _drop_cleared(track: Track, params: list[Param], held_norms: Norms) -> None:
    own = [(p, norm) for p, norm in zip(params, held_norms, strict=False) if track in p.tracks]
    # A model's gradients may be cleared as soon as they are copied for its master weights.
    cleared = {param.id for param, norm in own if not (norm or param.master_of or param.flat)}
    if not cleared:
        return
    kept = {param.id for param, _ in own} - cleared
    accumulation, pending = track.state(Accumulation), []
    for backward in accumulation.pending:
        reached = backward.params or set()
        if kept.isdisjoint(reached) and not cleared.isdisjoint(reached):
            backward.waiting -= 1
            backward.moved_weights = None
            accumulation.has_dropped = True
            _append(accumulation.dropped, backward)
        else:
            pending.append(backward)
    accumulation.pending = pending


def _append(backwards: list[PendingBackward], backward: PendingBackward) -> None:
    backwards.append(backward)
    if len(backwards) > MAX_PENDING:
        oldest = backwards.pop(0)
        if oldest.loss is not None and backwards[0].loss is not None and len(oldest.tracks) <= 1:
            backwards[0].loss += oldest.loss
