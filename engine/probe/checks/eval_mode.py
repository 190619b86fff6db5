"""Finds training that goes on in the eval mode which an evaluation left behind.

Eval mode that is followed at once by training is taken to be meant, as when freezing batch norm.
"""

import weakref
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import nn

from ...records.base import Place
from ...records.evidence import TrainedInEvalMode
from ..compat.state import sequence_nr
from ..script import naming
from ..script.frames import user_frame, user_frames, user_place
from ..training.check import BackwardPass, Check, Update
from ..training.tracks import Track

MAX_LAYERS = 50
MAX_MODELS = 256
_Span = tuple[int, int]  # the sequence numbers of one forward's nodes


@dataclass(slots=True)
class _Spell:
    """One model's time in eval mode."""

    model: weakref.ref[nn.Module]
    layers: list[str]
    place: Place | None = None
    code: CodeType | None = None  # the function that called `eval()`
    validated: bool = False  # it ran under no_grad
    validated_in_code: bool = False
    first_forward: _Span | None = None  # with grad
    last_forward: _Span | None = None
    meant: bool | None = None  # decided at the first backward that it feeds
    tracks: set[Track] = field(default_factory=set)


class EvalMode(Check):
    name = "eval-mode"

    def install(self) -> None:
        self._spells: dict[int, _Spell] = {}
        self._pending: dict[int, _Spell] = {}  # ran with grad since the last backward
        self._switches: dict[int, tuple[Place | None, CodeType | None]] = {}
        self._trained: dict[int, int] = {}  # each model's last step in train mode
        self._entered_at = 0
        self.probe.patches.observe(nn.Module, "eval", self._before_eval)

    def _before_eval(self, module: nn.Module) -> None:
        self.probe.guarded(self, self._switched, module)

    def _switched(self, module: nn.Module) -> None:
        frame = user_frame()
        switch = (user_place(), frame and frame.f_code)
        if len(self._switches) > MAX_MODELS**2:
            self._switches.clear()
        for part in map(id, nn.Module.modules(module)):
            self._switches[part] = switch
            if (spell := self._spells.get(part)) and not spell.meant:
                del self._spells[part]

    def root_entered(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        key = id(module)
        if module.training:
            if len(self._trained) > MAX_MODELS**2:
                self._trained.clear()
            self._trained[key] = self.probe.clock.step
            self._spells.pop(key, None)
            self._pending.pop(key, None)
            return
        spell = self._spells.get(key)
        if spell is None or spell.model() is not module:
            if len(self._spells) > MAX_MODELS:
                self._spells.clear()
            switch = self._switches.get(key, (None, None))
            spell = self._spells[key] = _Spell(weakref.ref(module), _modal_layers(module), *switch)
        if torch.is_grad_enabled():
            self._entered_at = sequence_nr()
        elif not spell.validated:
            spell.validated = True
            spell.validated_in_code = any(f.f_code is spell.code for f in user_frames())

    def root_left(self, module: nn.Module, output: Any) -> None:
        spell = self._spells.get(id(module)) if self._spells else None
        if spell and spell.layers and not spell.meant and torch.is_grad_enabled():
            spell.last_forward = (self._entered_at, sequence_nr())
            spell.first_forward = spell.first_forward or spell.last_forward
            self._pending[id(module)] = spell
            self.probe.end_cruise()

    def before_backward(self, backward: BackwardPass) -> None:
        if not self._pending or backward.feed is None:
            return
        pending, self._pending = self._pending, {}
        numbers = [node._sequence_nr() for node in backward.graph.nodes]

        def feeds(span: _Span | None) -> bool:
            return span is not None and any(span[0] <= number < span[1] for number in numbers)

        for key, spell in pending.items():
            model = spell.model()
            if model is None or not feeds(spell.last_forward):
                continue
            if spell.meant is None:
                spell.tracks = self.probe.catalog.tracks_of(model)
                evaluated = spell.validated or not feeds(spell.first_forward)
                trained = key in self._trained and any(track.steps for track in spell.tracks)
                by_helper = spell.validated_in_code and all(
                    frame.f_code is not spell.code for frame in user_frames()
                )
                spell.meant = not (evaluated and (trained or by_helper or _never_ran(model)))
            if not spell.meant:
                backward.feed.notes.setdefault("evaluating", []).append(spell)

    def before_update(self, update: Update) -> None:
        used = update.settlement.used if update.settlement else []
        for spell in used[0].notes.get("evaluating", ()) if used else ():
            shared = all(any(s is spell for s in f.notes.get("evaluating", ())) for f in used)
            model = spell.model()
            if shared and update.track in spell.tracks and model is not None:
                known = self.probe.catalog.model_of(model)
                self.probe.emit(
                    TrainedInEvalMode(
                        step=update.step,
                        model=known.label if known else naming.class_name(model),
                        layers=spell.layers,
                        place=spell.place or used[0].place,
                    )
                )


def _modal_layers(model: nn.Module) -> list[str]:
    """Those in eval mode that would behave differently in train mode."""
    layers = [
        f"{path} ({type(layer).__name__})"
        for path, layer in naming.submodules(model)
        if not layer.training and _is_modal(layer)
    ]
    return layers[:MAX_LAYERS]


def _is_modal(layer: nn.Module) -> bool:
    if isinstance(layer, nn.modules.batchnorm._NormBase):
        return layer.track_running_stats
    if isinstance(layer, nn.modules.dropout._DropoutNd):
        return layer.p > 0
    return isinstance(layer, nn.MultiheadAttention | nn.RNNBase) and layer.dropout > 0


def _never_ran(model: nn.Module) -> bool:
    """Nobody means to train with the placeholder statistics that batch norm starts with."""
    for _, layer in naming.submodules(model):
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_var is not None:
            return not layer.running_var.is_meta and bool((layer.running_var == 1).all())
    return False
