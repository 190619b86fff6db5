"""Works out which backwards feed which optimizer steps."""

from dataclasses import dataclass, field
from typing import Any

from ...records.base import Place
from .catalog import Param
from .check import BackwardPass, Update
from .tracks import Track

MAX_PENDING = 4096  # backwards waiting for one step; the oldest are then merged


@dataclass(slots=True, eq=False)
class Feed:
    """What remains of a backward until its gradients are used or cleared."""

    step: int
    loss: float | None
    place: Place | None
    reevaluation: bool
    tracks: list[Track]
    waiting: int  # the tracks that may yet use it
    params: set[int] | None = None  # those left with a gradient other than zero, once known
    fed: list[Track] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Account:
    """One track's backwards since its last step."""

    pending: list[Feed] = field(default_factory=list)
    dropped: list[Feed] = field(default_factory=list)  # their gradients were cleared
    left: tuple[list[Param], list[int]] = ([], [])  # the ids of the last one's `.grad` objects


@dataclass(slots=True)
class Settlement:
    used: list[Feed]
    dropped: list[Feed]
    replaced: bool  # the gradients are not the tensors that the backwards left

    @property
    def loss(self) -> float | None:
        first = [f.loss for f in self.used if not f.reevaluation and f.loss is not None]
        return sum(first) if first else None


class Feeds:
    def __init__(self) -> None:
        self.latest: Feed | None = None
        self._loose: list[Feed] = []  # the latest step's backwards that reached no track

    def account(self, track: Track) -> Account:
        return track.notes.get(self) or track.notes.setdefault(self, Account())

    def open(self, backward: BackwardPass) -> Feed:
        tracks = backward.tracks
        feed = self.latest = Feed(
            backward.step, backward.loss, backward.place, backward.reevaluation, [], 0
        )
        for track in tracks:
            if self.account(track).pending:
                self._drop_cleared(track, backward)
        self.extend(feed, tracks)
        if not tracks:
            if self._loose and self._loose[-1].step != feed.step:
                self._loose.clear()
            _append(self._loose, feed)
        return feed

    def extend(self, feed: Feed, tracks: list[Track]) -> None:
        for track in tracks:
            if track not in feed.tracks:
                feed.tracks.append(track)
                feed.waiting += 1
                _append(self.account(track).pending, feed)

    def cancel(self, feed: Feed) -> None:
        """Its backward raised, as on running out of memory: it feeds no step, and is not lost."""
        feed.waiting = 0
        for feeds in (self._loose, *(self.account(track).pending for track in feed.tracks)):
            if feed in feeds:
                feeds.remove(feed)

    def note_gradients(self, backward: BackwardPass, grads: list[Any]) -> None:
        left = (backward.params, list(map(id, grads)))
        for track in backward.tracks:
            self.account(track).left = left

    def _drop_cleared(self, track: Track, backward: BackwardPass) -> None:
        # A model's gradients may be cleared as soon as they are copied for its master weights.
        held = backward.held_norms or [None] * len(backward.params)
        own = [(p, n) for p, n in zip(backward.params, held, strict=False) if track in p.tracks]
        cleared = {param.id for param, norm in own if not norm and not param.master_of}
        if not cleared:
            return
        kept = {param.id for param, _ in own} - cleared
        account, pending = self.account(track), []
        for feed in account.pending:
            if feed.params and kept.isdisjoint(feed.params) and not cleared.isdisjoint(feed.params):
                feed.waiting -= 1
                _append(account.dropped, feed)
            else:
                pending.append(feed)
        account.pending = pending

    def settle(self, update: Update) -> Settlement:
        """Called when the step's gradients are known."""
        account = self.account(update.track)
        if len(account.pending) == 1 and not account.dropped and all(update.grad_norms):
            if len(update.active) == len(update.params):  # the usual step
                account.pending[0].waiting -= 1
                account.pending[0].fed.append(update.track)
                return Settlement([account.pending.pop()], [], False)
        del update.track.notes[self]
        norms = zip(update.active, update.grad_norms, strict=True)
        given = {update.params[index].id for index, norm in norms if norm != 0}
        used: list[Feed] = []
        dropped = account.dropped
        for feed in account.pending:
            feed.waiting -= 1
            cleared = feed.params and given.isdisjoint(feed.params)
            ours = not cleared or not {p.id for p in update.params}.isdisjoint(feed.params or ())
            (dropped if cleared and ours else used).append(feed)
        left = dict(zip(*account.left, strict=True)) if dropped else {}
        replaced = any(
            id(tensor.grad) != left[param]
            for param, tensor in zip(update.params, update.tensors, strict=True)
            if param in left and param.id in given
        )
        if replaced:  # assigned by hand, from copies of what was cleared
            used, dropped = [*(feed for feed in dropped if not feed.fed), *used], []
        if given and not used:
            used = [feed for feed in self._loose if feed.step == update.step]
        for feed in used:
            feed.fed.append(update.track)
        return Settlement(used, dropped, replaced)

    def skip(self, track: Track) -> None:
        """Forget the backwards of a skipped step, or of a closure's later evaluations."""
        for feed in track.notes.pop(self, Account()).pending:
            feed.waiting -= 1
            feed.fed.append(track)


def _append(feeds: list[Feed], feed: Feed) -> None:
    feeds.append(feed)
    if len(feeds) > MAX_PENDING:
        oldest = feeds.pop(0)
        if oldest.loss is not None and feeds[0].loss is not None and len(oldest.tracks) <= 1:
            feeds[0].loss += oldest.loss
