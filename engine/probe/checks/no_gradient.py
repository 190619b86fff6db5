"""Finds an optimizer's trainable parameters that no backward reaches."""

import functools
import itertools
import math
import operator
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence

from torch.nn import Module

from ...records.evidence import IdleParams
from ..compat.tensors import is_in_flat_parameter
from ..script.frames import is_user_class
from ..script.naming import submodules
from ..training.check import Check
from ..training.context import Context
from ..training.events import BackwardFacts, LiveStep, LoopCall, StepFacts, WeightsLoad
from ..training.parameters import Param, ids_of

# A pretrained model comes with parts that a task may not use, such as BERT's pooler. They are
# spare if they hold at most this share of its trainable weights. A cut graph leaves more idle.
MAX_SPARE_SHARE = 0.1


class _Sent:
    idle: tuple[list[int], list[int]] = ([], [])  # the ids, and those whose modules ran
    spare: frozenset[Param] | None = None  # found at the first step, and idle ever since


class NoGradientCheck(Check):
    name = "no-gradient"
    _reached: Sequence[Param] = ()  # by the latest backward

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # For each module of a library's model that has been loaded, by id: it and its model's id.
        self._pretrained: dict[int, tuple[weakref.ref[Module], int]] = {}

    def loop_call(self, call: LoopCall) -> None:
        if isinstance(call, WeightsLoad) and _is_librarys(type(call.module)):
            for _, module in submodules(call.module):
                forget = functools.partial(self._pretrained.pop, id(module))
                self._pretrained[id(module)] = weakref.ref(module, forget), id(call.module)

    def backward_measured(self, facts: BackwardFacts) -> None:
        self._reached = facts.params

    def track_began(self, step: LiveStep) -> None:
        if any(map(is_in_flat_parameter, step.tensors)):
            text = "idle parameters within an FSDP1 unit, which gets one gradient for them all"
            self.context.unchecked("fsdp1", text)

    def gradients_measured(self, step: StepFacts) -> None:
        idle, sent = [], step.track.state(_Sent)
        if step.inputs and (len(step.active) < len(step.params) or 0 in step.grad_norms):
            norms = dict(zip(step.active, step.grad_norms, strict=True))
            reached = set(ids_of(self._reached))
            for backward in (*step.inputs.used, *step.inputs.dropped):
                reached.update(backward.params or ())
            unreached = map(operator.not_, map(reached.__contains__, ids_of(step.params)))
            flags = map(operator.and_, unreached, step.trainable)
            idle = [
                param
                for index, param in itertools.compress(enumerate(step.params), flags)
                if not param.is_flat
                and norms.get(index, 0) == 0
                and (index not in norms or step.track.reached)
            ]
        if sent.spare is None:
            sent.spare = self._spare(idle, step)
        if sent.spare:
            sent.spare = sent.spare.intersection(idle)
            idle = list(itertools.filterfalse(sent.spare.__contains__, idle))
        if not (idle or sent.idle[0]):
            return
        ids = ids_of(idle)
        called = [param.id for param in idle if id(param.module()) in step.called]
        if (ids, called) != sent.idle:
            sent.idle = (ids, called)
            self.context.emit(
                IdleParams(step=step.step, track=step.track.id, params=ids, called=called)
            )

    def _spare(self, idle: list[Param], step: StepFacts) -> frozenset[Param]:
        if not (idle and self._pretrained):
            return frozenset()
        unused = self._weights_by_model(idle)
        whole = self._weights_by_model(itertools.compress(step.params, step.trainable))
        models = {model for model in unused if unused[model] <= MAX_SPARE_SHARE * whole[model]}
        return frozenset(param for param in idle if self._model_of(param) in models - {None})

    def _weights_by_model(self, params: Iterable[Param]) -> Counter[int | None]:
        weights: Counter[int | None] = Counter()
        for param in params:
            weights[self._model_of(param)] += math.prod(param.info.shape) if param.info else 0
        return weights

    def _model_of(self, param: Param) -> int | None:
        return self._pretrained.get(id(param.module()), (None, None))[1]


def _is_librarys(kind: type) -> bool:
    """torch's own classes, such as Sequential, hold what the user has put together."""
    return not (is_user_class(kind) or kind.__module__.startswith("torch."))
