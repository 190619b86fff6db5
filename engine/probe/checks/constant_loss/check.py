"""Samples the loss and its targets every few steps."""

import functools
import math
import random
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ....bounded import BoundedDict
from ....records.trends import LossSample, LossTerm
from ...compat import nodes
from ...compat.nodes import Node
from ...script.variables import is_a
from ...training.check import Check
from ...training.context import Context
from ...training.events import LiveBackward, LossCall, ModuleCall
from .constants import MIN_VARIED, Constant, constant_for
from .targets import Copy, Terms, copy_of

# Telling a weak signal from none takes many batches, and seeing a learning model go wrong few.
CLOSE_RATIO = 0.8
FIRST_STEPS = 30  # these count as close
FAR_GAP_STEPS, MAX_GAP_STEPS = 64, 200
ROUNDING = 1.0001  # a constant that is this near the floor is itself the right prediction
MAX_CALLS = 64  # of loss functions in one step
MAX_BACKWARDS = 16  # in one step
MAX_CONSTANTS = 16
MAX_NODES = 4 * MAX_CALLS  # between a backward's root and its loss functions
_SUMS = {"add", "sum", "mean", "stack", "view", "squeeze", "unsqueeze", "to_copy", "clone"}
_KEY = "torch_tui_targets"


class ConstantLossCheck(Check):
    name = "constant loss"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._constants: BoundedDict[Hashable, Constant] = BoundedDict(MAX_CONSTANTS)
        self._chance = random.Random(0)  # a fixed gap could keep missing one of a GAN's two losses
        self._gap = 0
        self._close_at = 0  # the last step with a loss that was not well below the constant's
        self._sampling: int | None = None  # the step, once it has had a backward
        self._calls = self._backwards = 0
        self._run_through: set[int] = set()  # the tracks of models that were fed another's output

    def forward_began(self, call: ModuleCall) -> None:
        """A critic that is frozen for the generator's turn leaves no parameter in that graph."""
        if call.grad_enabled and any(is_a(x, Tensor) and nodes.edge_of(x) for x in call.inputs):
            self._run_through.update(t.id for t in self.loop.tracks_of(call.module) if t.steps)

    def loss_computed(self, call: LossCall) -> None:
        edge = nodes.edge_of(call.loss) if is_a(call.loss, Tensor) else None
        is_next_step = self._sampling is not None and self.loop.step_looks_complete
        if edge and not is_next_step and self._calls < MAX_CALLS:
            self._calls += 1
            if copy := copy_of(call):
                edge[0].metadata[_KEY] = copy  # it goes with the graph, if no backward comes

    def backward_began(self, backward: LiveBackward) -> None:
        facts = backward.facts
        if self._sampling not in (None, facts.step) or self._backwards >= MAX_BACKWARDS:
            self._rest(facts.step)
            return
        self._sampling, self._backwards = facts.step, self._backwards + 1
        run_through, self._run_through = self._run_through, set()
        if not facts.tracks:
            return
        copies, is_whole = _summed_in(backward.graph.nodes[: len(backward.roots)])
        sample = LossSample(
            step=facts.step,
            tracks=sorted(run_through.union(track.id for track in facts.tracks)),
            is_whole=is_whole,
            maximizes=any(group.get("maximize") is True for group in facts.tracks[0].groups()),
            place=facts.place,
        )
        calls = [(copy.terms, len(copy.tensors)) for copy in copies]
        tensors = [tensor for copy in copies for tensor in copy.tensors]
        self.context.read_tensors(tensors, functools.partial(self._score, sample, calls))

    def _rest(self, step: int) -> None:
        if step < FIRST_STEPS or self._close_at == self._sampling:
            self._gap = 1 + step // 300
        else:
            self._gap = min(2 * self._gap + 2, max(FAR_GAP_STEPS, step // 20))
        self._sampling, self._calls, self._backwards = None, 0, 0
        self._run_through.clear()
        self.context.rest(min(self._gap, MAX_GAP_STEPS) + self._chance.randrange(4))

    def _score(
        self, sample: LossSample, calls: list[tuple[Terms, int]], arrays: list[Tensor]
    ) -> None:
        found: dict[Any, LossTerm] = {}
        is_whole, values = sample.is_whole, iter(arrays)
        for terms, count in calls:
            key = (tuple(sample.tracks), terms.place, terms.function, terms.classes)
            term = self._term(sample.step, key, terms, *(next(values) for _ in range(count)))
            if term is None:
                is_whole = False
                continue
            if other := found.get(key):
                term = replace(
                    term,
                    loss=term.loss + other.loss,
                    constant=term.constant + other.constant,
                    floor=term.floor + other.floor,
                )
            found[key] = term
        self.context.emit(replace(sample, terms=list(found.values()), is_whole=is_whole))

    def _term(
        self,
        step: int,
        key: Hashable,
        terms: Terms,
        returned: Tensor,
        target: Tensor,
        weights: Any = None,
    ) -> LossTerm | None:
        loss = returned.item()
        if not math.isfinite(loss):  # so may the targets be, and spoil the constant for good
            return None
        constant = self._constants[key] = self._constants.get(key) or constant_for(terms)
        best, floor = constant.loss_on(terms, target, weights)
        is_close = loss - floor > CLOSE_RATIO * (best - floor)
        if constant.varied and (is_close or constant.varied < MIN_VARIED):
            self._close_at = step
        if constant.varied < MIN_VARIED or not floor * ROUNDING < best < math.inf:
            return None
        return LossTerm(
            function=terms.function,
            place=terms.place,
            loss=loss - floor,
            constant=best - floor,
            floor=floor,
            is_rough=constant.is_rough,
        )


def _summed_in(roots: Sequence[Node]) -> tuple[list[Copy], bool]:
    """The calls of which the roots are a weighted sum, and whether nothing else is added."""
    copies, is_whole = [], bool(roots)
    found = list(roots)
    for node in found:  # it grows
        inputs = [child for child, _ in node.next_functions if child is not None]
        if copy := node.metadata.pop(_KEY, None):
            copies.append(copy)
        elif len(found) < MAX_NODES and (nodes.op(node) in _SUMS or _scales_a_number(node, inputs)):
            found += (child for child in inputs if child not in found)
        else:
            is_whole = False
    return copies, is_whole


def _scales_a_number(node: Node, inputs: list[Node]) -> bool:
    """A product with more elements weighs the samples, for which another constant is best."""
    if nodes.op(node) not in ("mul", "div") or len(inputs) != 1:
        return False
    return [math.prod(output.shape) for output in nodes.outputs(node)] == [1]
