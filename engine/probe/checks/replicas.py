"""Finds where a rank's weights or gradients are rewritten between the calls that we see.

That is how a script keeps its ranks together by hand. Only the rule sees all the ranks, and can
tell whether they came out equal.
"""

import functools
from dataclasses import dataclass, field

from ...records.evidence import RewrittenGradients, RewrittenWeights
from ..tensors.norms import Norms
from ..training.check import Check
from ..training.events import BackwardFacts, LiveStep, StepFacts
from ..training.parameters import Param

# A few small weights stand for all. They are read twice a step, and only where there are ranks.
MAX_TENSORS = 8
SMALL_ELEMENTS = 1 << 16


@dataclass(slots=True)
class _Watched:
    among: list[Param] = field(default_factory=list)  # the optimizer's, when these were chosen
    indices: list[int] = field(default_factory=list)
    left: Norms = field(default_factory=list)  # by the last step


class ReplicaCheck(Check):
    name = "rank-divergence"
    _latest: BackwardFacts | None = None

    def backward_measured(self, facts: BackwardFacts) -> None:
        last, self._latest = self._latest, facts
        if self.loop.world_size == 1:  # it is known from the first backward or step on
            self.context.ignore(*self.hooks)
            return
        if not last or last.step != facts.step:
            return
        if not any(facts.held_norms or ()):
            return
        left = dict(zip(last.params, last.grad_norms, strict=False))
        changed = {
            param.id: norm
            for param, held in zip(facts.params, facts.held_norms or (), strict=False)
            if held and (was := left.get(param))
            if abs((norm := held / (facts.scale or 1.0)) - was) > 1e-4 * was  # more than rounding
        }
        if changed:
            self.context.emit(
                RewrittenGradients(
                    step=facts.step,
                    microbatch=facts.microbatch,
                    params=list(changed)[:MAX_TENSORS],
                    norms=list(changed.values())[:MAX_TENSORS],
                    place=facts.place,
                )
            )

    def step_began(self, step: LiveStep) -> None:
        if self.loop.world_size == 1 or not step.facts.is_main:
            return
        watched = step.facts.track.state(_Watched)
        if watched.among != step.facts.params:
            watched.among, watched.indices = step.facts.params, _chosen(step)
            self.context.later(setattr, watched, "left", [])
        tensors = [step.tensors[index] for index in watched.indices]
        ids = [watched.among[index].id for index in watched.indices]
        self.context.read_norms(tensors, functools.partial(self._found, step.facts, ids))

    def _found(self, facts: StepFacts, ids: list[int], norms: Norms) -> None:
        left = facts.track.state(_Watched).left
        if left and left != norms:
            self.context.emit(
                RewrittenWeights(
                    step=facts.step, track=facts.track.id, params=ids, left=left, found=norms
                )
            )

    def weights_written(self, step: LiveStep) -> None:
        if self.loop.world_size > 1:
            watched = step.facts.track.state(_Watched)
            tensors = [step.tensors[index] for index in watched.indices]
            self.context.read_norms(tensors, functools.partial(setattr, watched, "left"))


def _chosen(step: LiveStep) -> list[int]:
    """Indices spread over the model, the same on every rank."""
    sizes = {i: tensor.numel() for i, tensor in enumerate(step.tensors) if tensor.requires_grad}
    small = [index for index, size in sizes.items() if size <= SMALL_ELEMENTS]
    if not small:
        return sorted(sizes, key=sizes.__getitem__)[:1]
    return small[:: -(-len(small) // MAX_TENSORS)]
