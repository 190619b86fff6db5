"""Gathers how many labels each microbatch of a step has, and how much they weigh together."""

import functools
from collections.abc import Hashable

from ....bounded import BoundedDict
from ....records.base import Place
from ....records.losses import Microbatch, Microbatches
from ...graph.labels import BY_HAND, NLL, head_of, label_losses
from ...tensors.fingerprints import tensors_of
from ...tensors.readable import is_plain
from ...training.check import Check
from ...training.context import Context
from ...training.events import Exit, LiveBackward, ModuleCall
from .looks import MAX_SITES, NEEDS, Looks
from .weights import Labels, LabelWeights

FIRST_STEPS = 6  # of a site that accumulates
STEPS_IF_UNEVEN = 32
UNEVEN = 1.5  # the largest count over the smallest, from which a site is worth those steps
MAX_MICROBATCHES = 64  # of a step; the first ones stand for the rest
MAX_LOSSES = 256  # in one backward, as where each time step has its own

_EMPTY = Microbatch(rows=0, labels=0, total_weight=0.0, largest_weight=0.0)
Site = tuple[Place | None, Hashable]  # the loss's line, and what tells its terms apart


class UnevenAccumulationCheck(Check):
    name = "uneven-accumulation"
    needs = NEEDS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._looks, self._weights = Looks(context), LabelWeights(context)
        self._rows: int | None = None  # of the first input since the last backward
        self._step = 0  # of the parts
        self._parts: dict[Site, dict[int, Microbatch]] = {}
        # For each line: the steps that were sent, and whether one of them was uneven.
        self._sent: BoundedDict[Place | None, tuple[int, bool]] = BoundedDict(MAX_SITES)

    def forward_began(self, call: ModuleCall) -> None:
        if self._rows is None and call.grad_enabled:
            sizes = (len(t) for _, t in tensors_of(call.inputs) if is_plain(t) and t.dim())
            self._rows = next(sizes, None)

    def backward_began(self, backward: LiveBackward) -> None:
        facts, graph, layout = backward.facts, backward.graph.nodes, backward.layout
        rows, self._rows = self._rows, None
        if facts.microbatch >= MAX_MICROBATCHES:
            return
        losses = list(label_losses(graph, layout, NLL | BY_HAND))
        if not 0 < len(losses) <= MAX_LOSSES:
            return
        sites = self.loop.sites_in(graph, layout)
        for loss in losses:
            # An image is one sample whatever its size, so a mean over its pixels is meant.
            if (ids := loss.target.ids) is not None and sum(size > 1 for size in ids.shape) <= 2:
                head = head_of(loss)
                term = (facts.place, loss.classes, head is not None and self.loop.find(head))
                site, size = (sites.site(loss.node).place, term), rows or ids.numel()
                then = functools.partial(self._add, site, facts.step, facts.microbatch, size)
                self._weights.watch(loss, then)

    def backward_ended(self, backward: LiveBackward) -> None:
        self._weights.read()
        self._looks.backward_ended()

    def backward_failed(self, backward: LiveBackward, error: BaseException) -> None:
        self._weights.forget()

    def _add(self, site: Site, step: int, microbatch: int, rows: int, labels: Labels) -> None:
        if step != self._step:
            self._send()
            self._step = step
        parts = self._parts.setdefault(site, {})
        so_far = parts.get(microbatch, _EMPTY)
        parts[microbatch] = Microbatch(
            rows=rows,
            labels=so_far.labels + int(labels.weights.count_nonzero()),
            total_weight=so_far.total_weight + abs(float(labels.weights.sum())),
            largest_weight=max(so_far.largest_weight, float(labels.weights.abs().max())),
        )
        steps, was_uneven = self._sent.get(site[0], (0, False))
        if len(parts) > 1 and steps < (STEPS_IF_UNEVEN if was_uneven else FIRST_STEPS):
            self._looks.stay()

    def _send(self) -> None:
        for (place, _), parts in self._parts.items():
            if len(parts) > 1:
                counts = [part.labels for part in parts.values()]
                steps, was_uneven = self._sent.get(place, (0, False))
                self._sent[place] = steps + 1, was_uneven or max(counts) >= UNEVEN * min(counts)
                self.context.emit(
                    Microbatches(step=self._step, parts=[*parts.values()], place=place)
                )
        self._parts.clear()

    def script_ended(self, ending: Exit) -> None:
        self.context.later(self._send)

    def close(self) -> None:
        self._weights.forget()
