"""Finds the batch behind a backward: its tensors, its rows' own losses and their dataset indices.

An ordinary step only notes what each model is given, by weak references. With a dashboard, the
latest step's batches are held too, for the questions that may be asked in a pause.
"""

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import Module

from ..compat import nodes, saved
from ..compat.nodes import Node
from ..compat.tensors import version
from ..graph.loss_terms import Term, loss_terms
from ..graph.walk import walk
from ..tensors.fingerprints import MAX_TENSORS, is_plain, tensors_of
from ..tensors.readable import scalar
from ..tensors.readback import Readback, Values
from .batches import Batches, Rows
from .events import LiveBackward, ModuleCall

MAX_CALLS = 16  # the latest with grad that were given data
MAX_HELD_MICROBATCHES = 64  # the latest of a step
MAX_HELD_BYTES = 1 << 20  # of predictions; larger ones are reduced to their rows' losses at once

Named = list[tuple[str, Tensor]]


class _Call(NamedTuple):
    module: weakref.ref[Module]
    made: range  # the numbers of its nodes
    inputs: list[tuple[str, Callable[[], Tensor | None]]]


class Part(NamedTuple):
    """One term of a loss, with the data that it was computed from."""

    inputs: Named  # of the models, by keyword or position
    others: list[Tensor]  # that may have come from a loader
    target: Tensor | None
    counted: Callable[[], Tensor] | None  # for a loss over classes: which targets count
    rows: int
    totals: Callable[[], list[Tensor]]  # `Term.by_row`, then the term's factors
    is_summed: bool


class Microbatch(NamedTuple):
    """What is held of one backward."""

    step: int
    number: int
    loss: float | None
    model: weakref.ref[Module] | None
    inputs: Named
    parts: list[Part]
    versions: list[tuple[Tensor, int]]

    @property
    def was_overwritten(self) -> bool:
        return any(version(tensor) != then for tensor, then in self.versions)


class Feed:
    def __init__(self, batches: Batches, readback: Readback, holds: bool) -> None:
        self._batches, self._readback, self._holds = batches, readback, holds
        self._calls: deque[_Call] = deque(maxlen=MAX_CALLS)
        self._pinned: deque[Named] = deque(maxlen=MAX_CALLS)  # until the next backward
        self.held: deque[Microbatch] = deque(maxlen=MAX_HELD_MICROBATCHES)

    def forward_ended(self, call: ModuleCall) -> None:
        positional = len(call.inputs) - len(call.keywords)
        named: Named = []
        for at, value in enumerate(call.inputs[: 2 * MAX_TENSORS]):
            name = str(at) if at < positional else call.keywords[at - positional]
            is_whole_batch = len(call.inputs) == positional == 1 and type(value) is not Tensor
            named += tensors_of(value, "" if is_whole_batch else name)
        if named := [(name, tensor) for name, tensor in named if not tensor.requires_grad]:
            inputs: Any = [(name, weakref.ref(tensor)) for name, tensor in named]
            made = range(call.first_node, nodes.next_number())
            self._calls.append(_Call(weakref.ref(call.module), made, inputs))
            if self._holds:
                self._pinned.append(named)

    def loss_measured(self, backward: LiveBackward) -> None:
        if not self._holds:
            return
        facts, calls = backward.facts, self._calls_in(backward.graph.nodes)
        if self.held and self.held[-1].step != facts.step:
            self.held.clear()
        inputs, parts = _inputs_of(calls), self._parts(backward, calls, is_thorough=False)
        data = [*(t for _, t in inputs), *(p.target for p in parts if p.target is not None)]
        versions = [(tensor, version(tensor)) for tensor in data if not tensor.is_inference()]
        model = calls[0].module if calls else None
        self.held.append(
            Microbatch(facts.step, facts.microbatch, facts.loss, model, inputs, parts, versions)
        )
        self._pinned.clear()

    def inputs(self, backward: LiveBackward) -> Named:
        """What the models were given on the way to this backward, as far as it is still alive."""
        return _inputs_of(self._calls_in(backward.graph.nodes))

    def read_rows(self, backward: LiveBackward, then: Callable[[Rows | None], None]) -> None:
        parts = self._parts(backward, self._calls_in(backward.graph.nodes), is_thorough=True)
        self.read_parts(parts, lambda _, rows: then(rows))

    def read_parts(self, parts: list[Part], then: Callable[[int, Rows | None], None]) -> None:
        """`then` gets the place of the part that gives most of the loss, and its rows."""
        found: list[tuple[float, Rows]] = []

        def arrived(is_summed: bool, samples: list[Any], arrays: list[Values]) -> None:
            (totals, weights), *factors = arrays
            with np.errstate(all="ignore"):
                losses = np.where((weights != 0) | np.isnan(totals), totals / weights, 0.0)
                whole = totals.sum()
                shares = totals / whole if whole else totals * 0
                size = abs(whole / (1 if is_summed else weights.sum()) * math.prod(factors)).item()
            rows = Rows(losses.tolist(), samples[0], shares.tolist())
            found.append((math.inf if math.isnan(size) else size, rows))

        def choose() -> None:
            best = max(range(len(found)), key=lambda at: found[at][0], default=0)
            then(best, found[best][1] if found else None)

        for part in parts:
            samples: list[Any] = []
            data = [*(tensor for _, tensor in part.inputs), *part.others]
            self._batches.identify(data, part.rows, samples.append)
            self._readback.later(part.totals(), functools.partial(arrived, part.is_summed, samples))
        self._readback.then(choose)

    def _calls_in(self, graph: Sequence[Node]) -> list[_Call]:
        """Those that made some of these nodes: not an evaluation that lacks its `no_grad`."""
        numbers = set(nodes.numbers(graph))
        return [call for call in self._calls if not numbers.isdisjoint(call.made)]

    def _parts(self, backward: LiveBackward, calls: list[_Call], is_thorough: bool) -> list[Part]:
        """`is_thorough` also looks for the data among all that the graph has saved."""
        terms, parts = loss_terms(backward.roots), []
        for node, term in terms:
            graph = backward.graph.nodes if len(terms) == 1 else walk([node]).nodes
            inputs = _inputs_of(calls if len(terms) == 1 else self._calls_in(graph))
            rows = _count_rows(term, [tensor for _, tensor in inputs])
            if not rows:
                continue
            others = [] if term.target is None else [term.target]
            others += _saved_data(graph) if is_thorough else []
            totals = functools.partial(_totals, term, rows)
            if term.tensors["self"].nbytes > MAX_HELD_BYTES:
                totals = functools.partial(list, totals())
            labels = term._replace(tensors={"target": others[0]}) if term.is_over_classes else None
            counted = labels.counted if labels else None
            is_summed = term.is_summed
            parts.append(Part(inputs, others, term.target, counted, rows, totals, is_summed))
        return parts


def _totals(term: Term, rows: int) -> list[Tensor]:
    factors = (scalar(factor) for factor in term.factors)
    return [term.by_row(rows), *(f.detach().clone() for f in factors if f is not None)]


def _inputs_of(calls: list[_Call]) -> Named:
    alive = {
        id(t): (name, t) for call in calls for name, ref in call.inputs if is_plain(t := ref())
    }
    return list(alive.values())  # type: ignore[arg-type]


def _count_rows(term: Term, inputs: list[Tensor]) -> int | None:
    """None if the loss is not over the rows of the batch, as when it picks some with a mask."""
    lengths = {len(tensor) for tensor in inputs if tensor.dim()}
    if term.rows in lengths or not (lengths or term.target is None):
        return term.rows
    tokens = (t for t in inputs if t.dim() == 2 and not t.is_floating_point())
    return next((len(t) for t in tokens if t.numel() == term.shape[0] == term.rows), None)


def _saved_data(graph: Sequence[Node]) -> list[Tensor]:
    """What the nodes nearest the inputs have saved that no op with grad made."""
    values = (v for node in reversed(graph) for _, v in saved.flattened(saved.tensors(node)))
    return [value for value in values if is_plain(value) and not value.requires_grad]
