"""Finds a model evaluated or saved while its schedule-free optimizer is in train mode."""

import weakref
from typing import Any, Literal

import torch
from torch import nn

from ...records.evidence import UsedInTrainMode
from ..script.frames import user_place
from ..training.check import Check, Update
from ..training.tracks import Track

MAX_DEPTH = 4  # of a checkpoint's nested dicts


class ScheduleFreeMode(Check):
    name = "eval-mode (schedule-free)"

    def install(self) -> None:
        self._unreported: weakref.WeakSet[Track] = weakref.WeakSet()  # since their last step
        self._watches_saves = False

    def after_update(self, update: Update) -> None:
        if update.outermost and _in_train_mode(update.track):
            self._unreported.add(update.track)
            if not self._watches_saves:
                self._watches_saves = True
                self.probe.patches.observe(torch, "save", self._before_save)

    def root_entered(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not module.training and not torch.is_grad_enabled() and self._unreported:
            suspects = set(filter(_in_train_mode, self._unreported))
            for track in suspects and suspects & self.probe.catalog.tracks_of(module):
                self._report(track, "evaluated")

    def _before_save(self, obj: Any = None, *_: Any, **__: Any) -> None:
        self.probe.guarded(self, self._saved, obj)

    def _saved(self, content: Any) -> None:
        """With the optimizer's state beside the weights, it is a checkpoint to resume from."""
        saved = _addresses(content, MAX_DEPTH)
        for track in list(filter(_in_train_mode, self._unreported)):
            holder = (track.wrapper or track.optimizer)()
            state = _addresses(dict(getattr(holder, "state", {})), MAX_DEPTH)
            if saved & _addresses(track.tensors(), 1) and not saved & state:
                self._report(track, "saved")

    def _report(self, track: Track, use: Literal["evaluated", "saved"]) -> None:
        self._unreported.discard(track)
        clock = self.probe.clock
        self.probe.emit(
            UsedInTrainMode(
                step=clock.step,
                track=track.id,
                optimizer=type((track.wrapper or track.optimizer)()).__name__,
                use=use,
                place=user_place(),
            )
        )


def _in_train_mode(track: Track) -> bool:
    if track.wrapper:
        return getattr(track.wrapper(), "train_mode", None) is True
    groups = track.groups()
    return bool(groups) and groups[0].get("train_mode") is True


def _addresses(content: Any, depth: int) -> set[int]:
    if type(content) in (torch.Tensor, nn.Parameter):
        return {content.data_ptr()} if content.layout is torch.strided else set()
    if isinstance(content, nn.Module):
        content = list(nn.Module.parameters(content))
    items = content.values() if isinstance(content, dict) else content
    if not depth or not isinstance(content, dict | list | tuple):
        return set()
    return {address for item in items for address in _addresses(item, depth - 1)}
