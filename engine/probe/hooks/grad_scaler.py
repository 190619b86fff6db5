"""Follows GradScaler: which losses it has scaled, and which steps it skips."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...records.loop import SkippedStep
from ..compat.state import loss_scale
from ..graph.walk import Graph
from ..script.frames import user_place

if TYPE_CHECKING:
    from ..session import Probe
    from ..training.tracks import Track

NODES_NEAR_ROOT = 16  # a scaled loss may still be divided, or added to another


class Scaling:
    def __init__(self, probe: Probe) -> None:
        self.scale: float | None = None  # of the latest backward
        self.unscaled: set[Track] = set()  # since that backward
        self._probe = probe
        self._scaled: deque[tuple[int, Tensor]] = deque(maxlen=NODES_NEAR_ROOT)

    def install(self) -> None:
        patches, scaler = self._probe.patches, torch.amp.GradScaler
        patches.observe(scaler, "scale", self._before_scale, self._after_scale)
        patches.observe(scaler, "unscale_", self._before_unscale)
        patches.observe(scaler, "step", self._before_step, self._after_step)

    def scale_of(self, graph: Graph) -> Tensor | None:
        if not self._scaled:
            return None
        near = {node._sequence_nr() for node in graph.nodes[:NODES_NEAR_ROOT]}
        return next((scale for number, scale in reversed(self._scaled) if number in near), None)

    def skip(self, track: Track) -> None:
        probe = self._probe
        probe.drain()
        probe.tracks.announce(track)
        scale = self.scale or 1.0
        probe.emit(
            SkippedStep(step=probe.clock.step, track=track.id, loss_scale=scale, place=user_place())
        )
        probe.feeds.skip(track)
        probe.notify("update_skipped", track)

    def _before_scale(self, scaler: Any, *_: Any, **__: Any) -> Any:
        return scaler

    def _after_scale(self, scaler: Any, scaled: Any) -> None:
        scale = loss_scale(scaler)
        for loss in scaled if isinstance(scaled, list | tuple) else (scaled,):
            node = getattr(loss, "grad_fn", None)
            if scale is not None and node is not None:
                self._scaled.append((node._sequence_nr(), scale))

    def _before_unscale(self, _: Any, optimizer: Any = None) -> None:
        self._probe.guarded(None, self._note_unscaled, optimizer)

    def _note_unscaled(self, optimizer: Any) -> None:
        if track := self._probe.tracks.behind(optimizer):
            self.unscaled.add(track)

    def _before_step(self, scaler: Any, optimizer: Any = None, *_: Any, **__: Any) -> Any:
        return None if loss_scale(scaler) is None else (optimizer, self._probe.updates.attempts)

    def _after_step(self, token: tuple[Any, int], _: Any) -> None:
        probe, (optimizer, attempts) = self._probe, token
        if probe.updates.attempts == attempts:
            track = probe.guarded(None, probe.tracks.behind, optimizer)
            if track:
                probe.guarded(None, self.skip, track)
                probe.checkpoint("backward")
