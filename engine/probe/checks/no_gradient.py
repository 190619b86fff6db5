"""Finds an optimizer's trainable parameters that no backward reaches."""

import itertools
import operator
from collections.abc import Sequence

from ...records.evidence import IdleParams
from ..compat.tensors import is_in_flat_parameter
from ..training.check import Check
from ..training.events import BackwardFacts, LiveStep, StepFacts
from ..training.parameters import Param, ids_of


class _Sent:
    idle: tuple[list[int], list[int]] = ([], [])  # the ids, and those whose modules ran


class NoGradientCheck(Check):
    name = "no-gradient"
    _reached: Sequence[Param] = ()  # by the latest backward

    def backward_measured(self, facts: BackwardFacts) -> None:
        self._reached = facts.params

    def track_began(self, step: LiveStep) -> None:
        if any(map(is_in_flat_parameter, step.tensors)):
            text = "idle parameters within an FSDP1 unit, which gets one gradient for them all"
            self.context.unchecked("fsdp1", text)

    def gradients_measured(self, step: StepFacts) -> None:
        idle = []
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
        elif not step.track.state(_Sent).idle[0]:
            return
        ids = ids_of(idle)
        called = [param.id for param in idle if id(param.module()) in step.called]
        sent = step.track.state(_Sent)
        if (ids, called) != sent.idle:
            sent.idle = (ids, called)
            self.context.emit(
                IdleParams(step=step.step, track=step.track.id, params=ids, called=called)
            )
