"""Finds the steps in a row on which a classifier's head gets labels of one class only."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....bounded import BoundedDict
from ....records.base import Place
from ....records.losses import ClassRun
from ...graph.labels import BINARY, NLL, head_of, label_losses, uses_of
from ...training.check import Check
from ...training.context import Context
from ...training.events import Exit, LiveBackward, LiveStep, LoopCall, WeightsLoad
from ...training.parameters import Param
from .looks import MAX_SITES, NEEDS, Looks

SHORTEST_RUN = 8  # steps; it is sent then, at each doubling, and when it ends
# Mixed steps that are watched at the start and after a run: shuffling a little blurs the borders.
PATIENCE = 16
FIRST_STEPS = 4  # of a run, in which other uses of the head are looked for
MAX_COPIED = 4096  # of more labels only the least and the largest are read
MAX_LOSSES = 16  # of one backward
MIXED = math.nan


@dataclass(slots=True)
class _Head:
    place: Place | None = None
    is_shared: bool = False  # it also feeds a loss whose labels cannot be read
    # Since its last step: the labels' one class or `MIXED`, and their number.
    label: float | None = None
    labels: int = 0
    run: ClassRun | None = None
    is_first_run: bool = False  # that run holds all steps of the head's optimizer
    last_class: int | None = None  # of the latest run that was sent
    patience: int = PATIENCE

    def pool(self, label: float, count: int = 0) -> None:
        self.label = label if self.label in (None, label) else MIXED
        self.labels += count


class OneClassCheck(Check):
    name = "one class in the labels"
    needs = NEEDS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._looks = Looks(context)
        self._heads: BoundedDict[Param, _Head] = BoundedDict(MAX_SITES)
        self._loads = 0

    def loop_call(self, call: LoopCall) -> None:
        self._loads += isinstance(call, WeightsLoad)

    def backward_began(self, backward: LiveBackward) -> None:
        graph, layout = backward.graph.nodes, backward.layout
        scored: Counter[Param] = Counter()
        losses = list(label_losses(graph, layout, NLL | BINARY))
        for loss in losses if len(losses) <= MAX_LOSSES else ():
            weight = head_of(loss)
            if weight is not None and (param := self.loop.find(weight)) is not None:
                scored[param] += 1
                head = self._heads.setdefault(param, _Head())
                head.place = head.place or self.loop.sites_in(graph, layout).site(loss.node).place
                self._read(head, loss.target.ids, loss.target.ignore_index)
        for param, tensor in zip(backward.facts.params, backward.tensors, strict=False):
            if (known := self._heads.get(param)) is None:
                continue
            if param not in scored:
                self.context.later(known.pool, MIXED)
            elif known.run and known.run.steps <= FIRST_STEPS:
                known.is_shared |= uses_of(tensor, graph, layout) > scored[param]

    def _read(self, head: _Head, target: Tensor | None, ignore_index: int | None) -> None:
        if target is None or not target.numel() or target.requires_grad:
            self.context.later(head.pool, MIXED)
        elif target.numel() <= MAX_COPIED:
            self.context.read_tensors(
                [target.clone()], functools.partial(_pool, head, ignore_index, 0)
            )
        else:
            ends = torch.stack(target.aminmax())
            self.context.read_tensors(
                [ends], functools.partial(_pool, head, ignore_index, target.numel())
            )

    def backward_ended(self, backward: LiveBackward) -> None:
        self._looks.backward_ended()

    def step_began(self, step: LiveStep) -> None:
        if step.facts.is_main:
            track = step.facts.track
            for param in filter(self._heads.__contains__, (*track.params, *track.covered)):
                self.context.later(self._stepped, param, step.facts.step, step.calls, self._loads)

    def _stepped(self, param: Param, step: int, earlier_steps: int, loads: int) -> None:
        head = self._heads.get(param)
        if head is None or head.label is None:
            return
        label, labels, head.label, head.labels = head.label, head.labels, None, 0
        is_pure = label.is_integer() and not head.is_shared
        if head.run and not (is_pure and (label, loads) == (head.run.label, head.run.loads)):
            self._send(head, head.run)
            head.run = None
        if is_pure:
            run = head.run or ClassRun(
                step=step,
                steps=0,
                labels=0,
                label=int(label),
                head=param.name,
                head_id=param.id,
                loads=loads,
                world_size=self.loop.world_size,
                place=head.place,
            )
            head.is_first_run = earlier_steps == run.steps and (head.is_first_run or not run.steps)
            head.run = replace(run, steps=run.steps + 1, labels=run.labels + labels)
            if head.run.steps.bit_count() == 1:
                self._send(head, head.run)
        else:
            head.patience -= 1
        if is_pure or head.patience > 0:
            self._looks.stay()

    def _send(self, head: _Head, run: ClassRun) -> None:
        if run.steps >= SHORTEST_RUN:
            self.context.emit(run)
            if run.label != head.last_class:
                head.last_class, head.patience = run.label, PATIENCE

    def script_ended(self, ending: Exit) -> None:
        self.context.later(self._send_last, ending.was_stopped)

    def _send_last(self, was_stopped: bool) -> None:
        for head in self._heads.values():
            if head.run:
                is_whole = head.is_first_run and not was_stopped
                self._send(head, replace(head.run, is_whole_run=is_whole))


def _pool(head: _Head, ignore_index: int | None, count: int, read: list[Tensor]) -> None:
    """`count` is 0 where all of the labels were read. Otherwise any class may lie between the
    ignored label and the other end."""
    labels = read[0].flatten().tolist()
    classes = set(labels) if count else set(labels) - {ignore_index}
    if classes - {ignore_index}:
        label = classes.pop() if len(classes) == 1 else MIXED
        head.pool(label, count or len(labels) - labels.count(ignore_index))
