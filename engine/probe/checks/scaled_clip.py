"""Sees gradient clipping, and whether GradScaler's scale was still on the gradients."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch

from ...records.base import Place
from ...records.evidence import ScaledClip
from ..script.frames import user_place
from ..tensors.norms import Norms, total
from ..training.catalog import Param
from ..training.check import BackwardPass, Check, Update
from ..training.tracks import Track

SHRUNK = 0.99  # a clip that leaves more of the norm than this did nothing


@dataclass(slots=True)
class _Clip:
    limit: float
    scale_was_read: bool
    place: Place | None


class Clipping(Check):
    name = "scaled-clip"

    def install(self) -> None:
        self._clips: weakref.WeakKeyDictionary[Track, _Clip] = weakref.WeakKeyDictionary()
        self._latest: weakref.WeakKeyDictionary[Track, tuple[list[Param], Norms]]
        self._latest = weakref.WeakKeyDictionary()
        self._scale_was_read = False
        patches, utils = self.probe.patches, torch.nn.utils
        for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
            patches.observe(utils, name, self._before_clip)
            if hasattr(utils.clip_grad, name):
                patches.set(utils.clip_grad, name, getattr(utils, name))
        patches.observe(torch.amp.GradScaler, "get_scale", self._before_get_scale)

    def _before_get_scale(self, *_: Any) -> None:
        self._scale_was_read = True

    def _before_clip(self, *args: Any, **kwargs: Any) -> None:
        """The parameters may be a generator, so their tracks are told apart later, by effect."""
        feed, scaling = self.probe.feeds.latest, self.probe.scaling
        if feed is None:
            return
        feed.notes["clipped"] = True
        limit = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
        if scaling.scale and isinstance(limit, int | float):
            for track in scaling.unscaled:  # the earlier clip was for another optimizer
                self._clips.pop(track, None)
            for track in set(self._latest) - scaling.unscaled:
                self._clips[track] = _Clip(limit, self._scale_was_read, user_place())

    def after_backward(self, backward: BackwardPass) -> None:
        for track in backward.tracks if backward.scale else ():
            self._latest[track] = (backward.params, [])

    def backward_measured(self, backward: BackwardPass) -> None:
        for track in backward.tracks if backward.scale else ():
            self._latest[track] = (backward.params, backward.grad_norms)

    def update_skipped(self, track: Track) -> None:
        self._clips.pop(track, None)
        self._latest.pop(track, None)

    def before_update(self, update: Update) -> None:
        if self.probe.scaling.scale is None:
            return
        clip, latest = self._clips.pop(update.track, None), self._latest.pop(update.track, None)
        scale = self.probe.scaling.scale
        if not (clip and latest and scale):
            return
        left = dict(zip(*latest, strict=False))
        given = zip(update.active_params, update.grad_norms, strict=False)
        pairs = [(left[param], norm) for param, norm in given if param in left]
        before, after = total(a for a, _ in pairs), total(b for _, b in pairs)
        if before and after is not None and after < SHRUNK * before:
            self.probe.emit(
                ScaledClip(
                    step=update.step,
                    track=update.track.id,
                    limit=float(clip.limit),
                    loss_scale=scale,
                    scale_was_read=clip.scale_was_read,
                    norm_before=before,
                    norm_after=after,
                    place=clip.place,
                )
            )
