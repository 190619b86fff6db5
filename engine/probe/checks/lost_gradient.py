"""Finds backwards whose gradients are cleared before anything uses them."""

import math
import sys
from typing import Any

import torch

from ...records.evidence import DiscardedGradient
from ..script.frames import user_place
from ..script.gradient_reads import may_read_gradients
from ..tensors.norms import Norms, measure_norms
from ..training.accumulation import Feed
from ..training.check import BackwardPass, Check, Stretch, Update
from ..training.tracks import Track

WITHOUT_STEP = 20  # discarded backwards after which no step is waited for
BYPASSES = 3  # times that weights move with no step, after which the optimizer counts as unused
ROUNDING = 2e-7  # of a float32 norm
RESCALING = 2e-2  # how unevenly clipping or unscaling can change half-precision norms


class Discards(Check):
    name = "lost-gradient"

    def install(self) -> None:
        self._latest: tuple[list[Any], Norms] = ([], [])
        for owner in (torch.optim.Optimizer, torch.nn.Module):
            self.probe.patches.observe(owner, "zero_grad", self._before_zero_grad)

    def _before_zero_grad(self, *_: Any, **__: Any) -> None:
        if (cruise := self.probe.cruise) and not cruise.pending:
            return
        self.probe.end_cruise()
        feed = self.probe.feeds.latest
        if feed and feed.waiting and not feed.fed:
            feed.notes.setdefault("cleared_at", user_place())
            if _is_out_of_memory(sys.exception()):
                self._give_up(feed.tracks)

    def backward_failed(self, backward: BackwardPass, error: BaseException) -> None:
        self._give_up(backward.tracks)

    def _give_up(self, tracks: list[Track]) -> None:
        """A script that recovers from an error is right to drop the step's earlier microbatches."""
        for track in tracks:
            for feed in self.probe.feeds.account(track).pending:
                feed.notes["spoilt"] = True

    def before_backward(self, backward: BackwardPass) -> None:
        feed = backward.feed
        if feed and backward.reaches_inputs:
            feed.notes["reaches_inputs"] = True
        for track in backward.tracks:
            dropped = self.probe.feeds.account(track).dropped
            if self not in track.notes:
                self._weigh(track, [])
            elif dropped and "weighed" not in dropped[-1].notes and not dropped[-1].fed:
                fresh = [f for f in dropped[-WITHOUT_STEP:] if "weighed" not in f.notes]
                for each in fresh:
                    each.notes["weighed"] = True
                self._weigh(track, fresh)
                self._judge_without_step(track, dropped)

    def _weigh(self, track: Track, dropped: list[Feed]) -> None:
        """A two-pass optimizer moves the weights with a gradient, and then clears it."""
        params = track.params
        track.notes.setdefault(self, ([], []))  # parameters and their norms, as last seen

        def arrived(norms: Norms) -> None:
            before = dict(zip(*track.notes[self], strict=False))
            track.notes[self] = (params, norms)
            pairs = ((before.get(param), norm) for param, norm in zip(params, norms, strict=False))
            known = [(a, b) for a, b in pairs if a is not None and b is not None]
            moved = any(_differ(a, b) for a, b in known) or (bool(before) and not known)
            for feed in dropped:
                feed.notes["moved"] = moved

        measure_norms(self.probe.readback, track.tensors(), arrived)

    def _judge_without_step(self, track: Track, dropped: list[Feed]) -> None:
        if not track.steps and sum(bool(f.notes.get("moved")) for f in dropped[-8:]) >= BYPASSES:
            track.bypassed = True
            self.probe.feeds.skip(track)
            text = f"updates of {track.name}: its weights move, but not in a step() that we see"
            self.probe.unchecked(f"bypassed {track.id}", text)
        elif len(dropped) % WITHOUT_STEP == 0:
            lost = _lost(dropped[-WITHOUT_STEP:-1])  # the last may still be being weighed
            if len(lost) == WITHOUT_STEP - 1:
                self._emit(track, lost, None)

    def backward_measured(self, backward: BackwardPass) -> None:
        self._latest = (backward.params, backward.grad_norms)
        if backward.feed and not math.isfinite(sum(filter(None, backward.grad_norms))):
            backward.feed.notes["spoilt"] = True

    def before_update(self, update: Update) -> None:
        settlement = update.settlement
        if settlement and settlement.dropped:
            lost = _lost(settlement.dropped)
            if lost and not self._mixed_by_hand(update):
                self._emit(update.track, lost, settlement.used)

    def _mixed_by_hand(self, update: Update) -> bool:
        """Copies of earlier gradients change each tensor differently; clipping scales all alike."""
        left = dict(zip(*self._latest, strict=True))
        given = zip(update.active_params, update.grad_norms, strict=True)
        ratios = [norm / was for param, norm in given if norm and (was := left.get(param))]
        return bool(ratios) and max(ratios) > (1 + RESCALING) * min(ratios)

    def update_measured(self, update: Update) -> None:
        norms: Any = update.weight_norms
        if rough := set(update.estimated):
            norms = [
                None if p in rough else n for p, n in zip(update.active_params, norms, strict=False)
            ]
        update.track.notes[self] = (update.active_params, norms)

    def cruised(self, stretch: Stretch) -> None:
        stretch.track.notes[self] = (stretch.params, stretch.weight_norms)

    def _emit(self, track: Track, lost: list[Feed], used: list[Feed] | None) -> None:
        first = lost[0]
        cleared_at = next(filter(None, (feed.notes.get("cleared_at") for feed in lost)), None)
        self.probe.emit(
            DiscardedGradient(
                step=first.step,
                track=track.id,
                track_step=track.steps,
                count=len(lost),
                used=None if used is None else len(used),
                params=[param.id for param in track.params if param.id in (first.params or ())],
                same_site=any(feed.place == first.place for feed in used or ()),
                inspected=any("clipped" in feed.notes for feed in lost),
                may_be_read=may_read_gradients(first.place, cleared_at),
                reaches_inputs=all("reaches_inputs" in feed.notes for feed in lost),
                place=first.place,
                cleared_at=cleared_at,
            )
        )


def _lost(dropped: list[Feed]) -> list[Feed]:
    if any("spoilt" in feed.notes for feed in dropped):  # skipped, and with good reason
        return []
    unused = (feed for feed in dropped if not (feed.fed or feed.waiting or feed.reevaluation))
    return [feed for feed in unused if not feed.notes.get("moved")]


def _is_out_of_memory(error: BaseException | None) -> bool:
    if type(error) is RuntimeError:  # as the CPU's and Apple's allocators raise it
        return "memory" in str(error)
    return isinstance(error, MemoryError | torch.OutOfMemoryError)


def _differ(a: float, b: float) -> bool:
    return abs(a - b) > ROUNDING * max(a, b)
