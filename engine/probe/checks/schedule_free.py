"""Finds a model evaluated or saved while its schedule-free optimizer is in train mode."""

import weakref
from typing import Any, Literal

from torch import nn, strided

from ...records.evidence import UsedInTrainMode
from ..script.frames import user_place
from ..tensors.readable import PLAIN_CLASSES, local
from ..training.check import Check
from ..training.context import Context
from ..training.events import LiveStep, LoopCall, ModuleCall, Save
from ..training.parameters import Track

MAX_DEPTH = 4  # of a checkpoint's nested dicts


class ScheduleFreeCheck(Check):
    name = "eval-mode (schedule-free)"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._reported: weakref.WeakKeyDictionary[Track, int]  # with their steps by then
        self._reported = weakref.WeakKeyDictionary()
        context.ignore("forward_began")

    def track_began(self, step: LiveStep) -> None:
        if _train_mode(step.facts.track) is not None:
            self._reported[step.facts.track] = 0
            self.context.ignore()

    def _suspects(self) -> list[Track]:
        stepped = (track for track, steps in list(self._reported.items()) if track.steps > steps)
        return [track for track in stepped if _train_mode(track) is True]

    def forward_began(self, call: ModuleCall) -> None:
        if not (call.grad_enabled or call.module.training):
            suspects = set(self._suspects())
            for track in suspects and suspects & self.loop.tracks_of(call.module):
                self._report(track, "evaluated")

    def loop_call(self, call: LoopCall) -> None:
        if isinstance(call, Save) and self._reported:
            self._saved(call.content)

    def _saved(self, content: Any) -> None:
        """With the optimizer's state beside the weights, it is a checkpoint to resume from."""
        saved = _addresses(content, MAX_DEPTH)
        for track in self._suspects():
            holder = (track.wrapper or track.optimizer)()
            state = _addresses(dict(getattr(holder, "state", {})), MAX_DEPTH)
            if saved & _addresses(track.tensors(), 1) and not saved & state:
                self._report(track, "saved")

    def _report(self, track: Track, use: Literal["evaluated", "saved"]) -> None:
        self._reported[track] = track.steps
        self.context.emit(
            UsedInTrainMode(
                step=self.loop.step,
                track=track.id,
                optimizer=type((track.wrapper or track.optimizer)()).__name__,
                use=use,
                place=user_place(),
            )
        )


def _train_mode(track: Track) -> Any:
    """None for an optimizer that is not schedule-free."""
    if track.wrapper:
        return getattr(track.wrapper(), "train_mode", None)
    groups = track.groups()
    return groups[0].get("train_mode") if groups else None


def _addresses(content: Any, depth: int) -> set[int]:
    if type(content) in PLAIN_CLASSES:
        is_dense = local(content) is not None and content.layout is strided
        return {content.data_ptr()} if is_dense else set()
    if isinstance(content, nn.Module):
        content = list(nn.Module.parameters(content))
    items = content.values() if isinstance(content, dict) else content
    if not depth or not isinstance(content, dict | list | tuple):
        return set()
    return {address for item in items for address in _addresses(item, depth - 1)}
