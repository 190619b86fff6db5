"""Finds training that goes on in the eval mode which an evaluation left behind.

Eval mode that is followed at once by training is taken to be meant, as when freezing batch norm.
"""

import weakref
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import nn

from ...bounded import BoundedDict
from ...records.base import Place
from ...records.evidence import TrainedInEvalMode
from ..compat import modules, nodes
from ..compat.features import Feature
from ..script import naming
from ..script.frames import user_frames
from ..script.modal_layers import layer_label, modal_kind
from ..tensors.readable import readable
from ..training.accumulation import PendingBackward
from ..training.check import Check
from ..training.context import Context
from ..training.events import LiveBackward, LoopCall, ModuleCall, StepFacts, SwitchToEval
from ..training.parameters import Track

MAX_LAYERS = 50
MAX_MODELS = 256
MAX_MODULES = 65_536
_Span = tuple[int, int]  # the sequence numbers of one forward's nodes


@dataclass(slots=True, eq=False)
class _EvalPeriod:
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
    tracks: weakref.WeakSet[Track] = field(default_factory=weakref.WeakSet)


class EvalModeCheck(Check):
    name = "eval-mode"
    needs = (Feature.MODULE_CALLS, Feature.NODE_ORDER)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # These four are by the id of a module.
        self._periods: BoundedDict[int, _EvalPeriod] = BoundedDict(MAX_MODELS)
        self._pending: dict[int, _EvalPeriod] = {}  # ran with grad, and may feed the next backward
        self._switches: BoundedDict[int, tuple[Place | None, CodeType | None]]
        self._switches = BoundedDict(MAX_MODULES)
        self._trained: BoundedDict[int, None] = BoundedDict(MAX_MODULES)  # ran in train mode
        self._fed_by: weakref.WeakKeyDictionary[PendingBackward, list[_EvalPeriod]]
        self._fed_by = weakref.WeakKeyDictionary()
        # Until a model is called with grad in eval mode.
        context.ignore("forward_ended", "backward_began", "gradients_measured")

    def loop_call(self, call: LoopCall) -> None:
        if isinstance(call, SwitchToEval):
            for part in map(id, nn.Module.modules(call.module)):
                self._switches[part] = (call.place, call.caller)
                if (period := self._periods.get(part)) and not period.meant:
                    del self._periods[part]

    def forward_began(self, call: ModuleCall) -> None:
        module, key = call.module, id(call.module)
        if module.training:
            if key not in self._trained:
                self._trained[key] = None
            self._periods.pop(key, None)
            self._pending.pop(key, None)
            return
        period = self._periods.get(key)
        if period is None or period.model() is not module:
            switch = self._switches.get(key, (None, None))
            period = _EvalPeriod(weakref.ref(module), _modal_layers(module), *switch)
            self._periods[key] = period
        if call.grad_enabled:
            self.context.ignore()
        elif not period.validated:
            period.validated = True
            period.validated_in_code = any(f.f_code is period.code for f in user_frames())

    def forward_ended(self, call: ModuleCall, output: Any) -> None:
        period = self._periods.get(id(call.module))
        if period and period.layers and not period.meant and call.grad_enabled:
            period.last_forward = (call.first_node, nodes.next_number())
            period.first_forward = period.first_forward or period.last_forward
            self._pending[id(call.module)] = period

    def backward_began(self, backward: LiveBackward) -> None:
        if not self._pending:
            return
        pending, self._pending = self._pending, {}
        numbers = nodes.numbers(backward.graph.nodes)

        def feeds(span: _Span | None) -> bool:
            return span is not None and any(span[0] <= number < span[1] for number in numbers)

        for key, period in pending.items():
            model = period.model()
            if model is None or not feeds(period.last_forward):
                continue
            if period.meant is None:
                period.tracks.update(self.loop.tracks_of(model))
                evaluated = period.validated or not feeds(period.first_forward)
                trained = key in self._trained and any(track.steps for track in period.tracks)
                by_helper = period.validated_in_code and all(
                    frame.f_code is not period.code for frame in user_frames()
                )
                period.meant = not (evaluated and (trained or by_helper or _never_ran(model)))
            if not period.meant:
                self._pending[key] = period  # another backward may go through the same graph
                self._fed_by.setdefault(backward.facts.pending, []).append(period)

    def gradients_measured(self, step: StepFacts) -> None:
        used = step.inputs.used if step.inputs and self._fed_by else []
        for period in self._fed_by.get(used[0], ()) if used else ():
            shared = all(period in self._fed_by.get(backward, ()) for backward in used)
            model = period.model()
            if shared and step.track in period.tracks and model is not None:
                known = self.loop.model_of(model)
                self.context.emit(
                    TrainedInEvalMode(
                        step=step.step,
                        model=known.label if known else naming.class_name(model),
                        layers=period.layers,
                        place=period.place or used[0].place,
                    )
                )


def _modal_layers(model: nn.Module) -> list[str]:
    """Those in eval mode that would behave differently in train mode."""
    layers = [
        layer_label(path, layer)
        for path, layer in naming.submodules(model)
        if not layer.training and modal_kind(layer)
    ]
    return layers[:MAX_LAYERS]


def _never_ran(model: nn.Module) -> bool:
    """Nobody means to train with the placeholder statistics that batch norm starts with."""
    for _, layer in naming.submodules(model):
        if modules.is_a(layer, "batch norm") and layer.running_var is not None:
            variances = readable(layer.running_var)
            return variances is not None and bool((variances == 1).all())
    return False
