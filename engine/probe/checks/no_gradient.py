"""Finds an optimizer's trainable parameters that no backward reaches."""

import functools
import math
import operator
import weakref
from collections import Counter
from collections.abc import Iterable, Set
from itertools import compress, filterfalse, repeat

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

_is_flat, _owner = operator.attrgetter("is_flat"), operator.attrgetter("owner")


class _Sent:
    idle: tuple[list[int], list[int]] = ([], [])  # the ids, and those whose modules ran
    spare: frozenset[Param] | None = None  # found at the first step, and idle ever since


class NoGradientCheck(Check):
    name = "no-gradient"
    _latest: BackwardFacts | None = None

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
        self._latest = facts

    def track_began(self, step: LiveStep) -> None:
        if any(map(is_in_flat_parameter, step.tensors)):
            text = "idle parameters within an FSDP1 unit, which gets one gradient for them all"
            self.context.unchecked("fsdp1", text)

    def gradients_measured(self, step: StepFacts) -> None:
        idle, sent = self._idle(step), step.track.state(_Sent)
        if is_first := sent.spare is None:
            sent.spare = self._spare(idle, step)
        if sent.spare:
            sent.spare = sent.spare.intersection(idle)
            idle = list(filterfalse(sent.spare.__contains__, idle))
        if not (idle or sent.idle[0]):
            return
        ids, called = ids_of(idle), ids_of(_run_among(idle, step.called))
        if not is_first:  # one that has only had no turn, as an expert has, is no news
            ids = list(filter({*sent.idle[0], *called}.__contains__, ids))
        if (ids, called) != sent.idle:
            sent.idle = (ids, called)
            self.context.emit(
                IdleParams(step=step.step, track=step.track.id, params=ids, called=called)
            )

    def _idle(self, step: StepFacts) -> list[Param]:
        """A step may have thousands of parameters, so no loop of Python goes through them."""
        if not step.inputs or (len(step.active) == len(step.params) and 0 not in step.grad_norms):
            return []
        fed = set(ids_of(_reached(self._latest, step))) if self._latest else set()
        for backward in (*step.inputs.used, *step.inputs.dropped):
            fed.update(backward.params or ())
        given, is_nonzero = ids_of(step.active_params), map(operator.ne, step.grad_norms, repeat(0))
        fed.update(compress(given, is_nonzero) if step.track.reached else given)
        trainable = list(filterfalse(_is_flat, compress(step.params, step.trainable)))
        is_fed = map(fed.__contains__, ids_of(trainable))
        return list(compress(trainable, map(operator.not_, is_fed)))

    def _spare(self, idle: list[Param], step: StepFacts) -> frozenset[Param]:
        if not (idle and self._pretrained):
            return frozenset()
        unused = self._weights_by_model(idle)
        whole = self._weights_by_model(compress(step.params, step.trainable))
        models = {model for model in unused if unused[model] <= MAX_SPARE_SHARE * whole[model]}
        return frozenset(param for param in idle if self._model_of(param) in models - {None})

    def _weights_by_model(self, params: Iterable[Param]) -> Counter[int | None]:
        weights: Counter[int | None] = Counter()
        for param in params:
            weights[self._model_of(param)] += math.prod(param.info.shape) if param.info else 0
        return weights

    def _model_of(self, param: Param) -> int | None:
        return self._pretrained.get(id(param.module()), (None, None))[1]


def _reached(backward: BackwardFacts, step: StepFacts) -> Iterable[Param]:
    """Compiled code and custom functions have edges to all their weights, and may give some None.
    But FSDP leaves None where a shard is empty, and a hook may take every gradient away."""
    if None not in backward.grad_norms or backward.grad_norm is None:
        return backward.params
    norms, given = zip(backward.params, backward.grad_norms, strict=False), set(step.active_params)
    return (p for p, norm in norms if norm is not None or p.is_swapped or p in given)


def _run_among(params: list[Param], called: Set[int]) -> Iterable[Param]:
    """Those whose modules have these ids."""
    owned = list(filter(_owner, params))
    modules = map(weakref.ref.__call__, map(_owner, owned))
    return compress(owned, map(called.__contains__, map(id, modules)))


def _is_librarys(kind: type) -> bool:
    """torch's own classes, such as Sequential, hold what the user has put together."""
    return not (is_user_class(kind) or kind.__module__.startswith("torch."))
