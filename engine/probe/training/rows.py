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

import torch
from torch import Tensor
from torch.nn import Module

from ..compat import nodes, saved
from ..compat.nodes import Node
from ..compat.tensors import version
from ..graph.loss_terms import Term, loss_terms
from ..graph.walk import walk
from ..tensors.fingerprints import MAX_TENSORS, tensors_of
from ..tensors.readable import is_plain, scalar
from ..tensors.readback import Readback
from ..tensors.weak import WeakTensor, weak_data
from .batches import Batches, Rows
from .events import LiveBackward, ModuleCall

NOTED_CALLS = 4  # after a backward or a batch; a loop over time steps makes hundreds
MAX_CALLS = 16  # the latest that were given data and made a graph
MAX_MICROBATCHES = 64  # the latest of a step
MAX_HELD_BYTES = 64 << 20  # of the data before the latest microbatch's, and of its calls' inputs
MIN_SHARE = 0.2  # of the loss; a smaller term is a regulariser, beside a loss that cannot be told
MAX_PREDICTION_BYTES = 1 << 20  # larger ones are reduced to their rows' losses at once
_POSITIONS = tuple(map(str, range(MAX_TENSORS)))
_ONLY_TENSORS = {Tensor}

Named = list[tuple[str, Tensor]]  # by keyword or position


class _Call(NamedTuple):
    module: weakref.ref[Module]
    made: range  # the numbers of its nodes
    inputs: list[tuple[str, WeakTensor]]
    held: Named  # the same, with a dashboard and until the next backward


class Part(NamedTuple):
    """One term of a loss with the data behind it, or the data alone if the loss cannot be told."""

    size: int  # in rows
    inputs: Named
    others: list[Tensor]  # that may have come from a loader
    term: Term | None = None
    root: Tensor | None = None  # the whole loss, if that is one number
    totals: Tensor | None = None  # `Term.by_row`, where the term no longer has its predictions

    @property
    def target(self) -> Tensor | None:
        return self.term.tensors.get("target") if self.term else None


class Microbatch(NamedTuple):
    """What is held of one backward."""

    step: int
    number: int
    loss: float | None
    model: weakref.ref[Module] | None
    parts: list[Part]
    versions: list[tuple[Tensor, int]]  # of all their data

    @property
    def was_overwritten(self) -> bool:
        return any(version(tensor) != then for tensor, then in self.versions)


class Feed:
    def __init__(self, batches: Batches, readback: Readback) -> None:
        self._batches, self._readback, self.holds = batches, readback, False
        self.calls_left = NOTED_CALLS
        self._first_inputs: list[tuple[str, WeakTensor]] = []
        self._calls: deque[_Call] = deque(maxlen=MAX_CALLS)
        self.held: deque[Microbatch] = deque(maxlen=MAX_MICROBATCHES)

    def hold(self, holds: bool) -> None:
        self.holds = holds
        if not holds:
            self.held.clear()
            self._let_go(self._calls)

    def graph_built(self, call: ModuleCall, made: range) -> None:
        self.calls_left -= 1
        given = call.inputs
        if call.keywords or set(map(type, given)) != _ONLY_TENSORS:
            named = _named_inputs(call)
        else:
            named = list(zip(_POSITIONS, given, strict=False))
        inputs = [(name, weak) for name, tensor in named if (weak := weak_data(tensor))]
        if not inputs:
            return
        held = [pair for pair in named if weak_data(pair[1])] if self.holds else []
        self._first_inputs = self._first_inputs or inputs
        self._calls.append(_Call(weakref.ref(call.module), made, inputs, held))
        if held and sum(t.nbytes for each in self._calls for _, t in each.held) > MAX_HELD_BYTES:
            self._let_go(list(self._calls)[:-1])

    def shapes(self) -> list[Any]:
        """Of the data in the first call of a model since the last backward, if there was any."""
        return [weak.form for _, weak in self._first_inputs]

    def _let_go(self, calls: Sequence[_Call]) -> None:
        for call in calls:
            call.held.clear()

    def loss_measured(self, backward: LiveBackward) -> None:
        self.calls_left, self._first_inputs = NOTED_CALLS, []
        if not self.holds:
            return
        facts, graph, held = backward.facts, backward.graph.nodes, self.held
        if held and held[-1].step != facts.step:
            held.clear()
        while sum(tensor.nbytes for each in held for tensor, _ in each.versions) > MAX_HELD_BYTES:
            held.popleft()
        calls = self._calls_in(graph)
        parts = [_light(part) for part in self._parts(backward.roots, graph, calls, False)]
        data = (tensor for part in parts for tensor in _data_of(part))
        versions = [(tensor, version(tensor)) for tensor in data if not tensor.is_inference()]
        model = calls[0].module if calls else None
        held.append(Microbatch(facts.step, facts.microbatch, facts.loss, model, parts, versions))
        self._let_go(self._calls)

    def read_rows(self, backward: LiveBackward, then: Callable[[Rows | None], None]) -> None:
        graph = backward.graph.nodes
        parts = self._parts(backward.roots, graph, self._calls_in(graph), True)
        told = [part for part in parts if part.term]
        self._read(
            told,
            self._readback,
            lambda found: then(found[1] if found and found[1].losses else None),
        )

    def rows_behind(self, roots: Sequence[Any]) -> Rows | None:
        graph = walk(roots).nodes
        found = self.read_now(self._parts(roots, graph, self._calls_in(graph), True))
        return found and found[1]

    def read_now(self, parts: list[Part]) -> tuple[Part, Rows] | None:
        """It waits for the device, on a queue of its own, so it may be called in a callback."""
        readback, found = Readback(lambda _: None), list[tuple[Part, Rows] | None]()
        readback.never_lags = True
        self._read(parts, readback, found.append)
        return found[0]

    def _read(
        self,
        parts: list[Part],
        readback: Readback,
        then: Callable[[tuple[Part, Rows] | None], None],
    ) -> None:
        """`then` gets the part that gives most of the loss, and its rows."""
        samples: list[list[int] | None] = []
        values: list[list[Tensor]] = []
        for part in parts:
            self._batches.identify(_data_of(part), part.size, readback, samples.append)
            readback.later(_numbers_of(part), values.append)
        # A callback that waits must not hold the script's tensors.
        bare = [Part(part.size, [], []) for part in parts]
        are_means = [bool(part.term and part.term.is_averaged) for part in parts]
        kept = parts if readback.never_lags else bare
        readback.then(functools.partial(_choose, kept, are_means, samples, values, then))

    def _calls_in(self, graph: Sequence[Node]) -> list[_Call]:
        """Those that made some of these nodes: not an evaluation that lacks its `no_grad`."""
        numbers = set(nodes.numbers(graph))
        return [call for call in self._calls if not numbers.isdisjoint(call.made)]

    def _parts(
        self, roots: Sequence[Any], graph: Sequence[Node], calls: list[_Call], is_thorough: bool
    ) -> list[Part]:
        """`is_thorough` also looks for the data among all that the graph has saved."""
        terms, parts = loss_terms(roots), []
        root = scalar(roots[0]) if len(roots) == 1 else None
        root = None if root is None else root.detach()
        for node, term in terms:
            own = graph if len(terms) == 1 else walk([node]).nodes
            inputs = _inputs_of(calls if own is graph else self._calls_in(own))
            if size := _count_rows(term, [tensor for _, tensor in inputs]):
                others = [term.tensors["target"]] if "target" in term.tensors else []
                parts.append(Part(size, inputs, others + _saved_data(own, is_thorough), term, root))
        if parts or not (inputs := [(name, t) for name, t in _inputs_of(calls) if t.dim()]):
            return parts
        return [Part(len(inputs[0][1]), inputs, _saved_data(graph, is_thorough))]


def _named_inputs(call: ModuleCall) -> Named:
    positional = len(call.inputs) - len(call.keywords)
    if len(call.inputs) == positional == 1:  # the whole batch
        return tensors_of(call.inputs[0])
    names = [*map(str, range(positional)), *call.keywords][: 2 * MAX_TENSORS]
    given = zip(names, call.inputs, strict=False)
    return [pair for name, value in given for pair in tensors_of(value, name)]


def _inputs_of(calls: list[_Call]) -> Named:
    found: dict[tuple[int, Any], tuple[str, Tensor]] = {}
    for call in calls:
        for name, tensor in call.held or ((name, weak()) for name, weak in call.inputs):
            if tensor is not None and is_plain(tensor):
                found.setdefault((tensor.data_ptr(), tensor.shape), (name, tensor))
    return list(found.values())


def _data_of(part: Part) -> list[Tensor]:
    return [*(tensor for _, tensor in part.inputs), *part.others]


def _count_rows(term: Term, inputs: list[Tensor]) -> int | None:
    """None if the loss is not over the rows of the batch, as when it picks some with a mask."""
    lengths = {len(tensor) for tensor in inputs if tensor.dim()}
    if term.rows in lengths or (not lengths and "target" in term.tensors):
        return term.rows
    tokens = (t for t in inputs if t.dim() == 2 and not t.is_floating_point())
    return next((len(t) for t in tokens if t.numel() == term.shape[0] == term.rows), None)


def _saved_data(graph: Sequence[Node], is_wanted: bool) -> list[Tensor]:
    """What the nodes have saved that needs no gradient, from those nearest the inputs on."""
    searched = reversed(graph) if is_wanted else ()
    values = (value for node in searched for _, value in saved.flattened(saved.tensors(node)))
    return [value for value in values if is_plain(value) and not value.requires_grad]


def _light(part: Part) -> Part:
    """Fit to be held."""
    term = part.term
    if term is None or term.tensors["self"].nbytes <= MAX_PREDICTION_BYTES:
        return part
    rest = {name: tensor for name, tensor in term.tensors.items() if name == "target"}
    return part._replace(term=term._replace(tensors=rest), totals=term.by_row(part.size))


def _numbers_of(part: Part) -> list[Tensor]:
    if part.term is None:
        return []
    totals = part.term.by_row(part.size) if part.totals is None else part.totals
    root = totals.new_zeros(()) if part.root is None else part.root
    return [totals, *(number.detach().clone() for number in (root, *part.term.factors))]


def _choose(
    parts: list[Part],
    are_means: list[bool],
    samples: list[list[int] | None],
    values: list[list[Tensor]],
    then: Callable[[tuple[Part, Rows] | None], None],
) -> None:
    found = []
    for part, is_mean, indices, arrays in zip(parts, are_means, samples, values, strict=True):
        rows, whole = Rows([], indices, [], part.size), 0.0
        if arrays:
            (totals, weights), root, *factors = arrays
            summed, loss = totals.sum().item(), root.item()
            count = (is_mean and weights.sum().item()) or 1
            whole = abs(summed / count * math.prod(map(Tensor.item, factors)))
            if not (math.isfinite(loss) and whole < MIN_SHARE * abs(loss)):
                losses = torch.where((weights != 0) | totals.isnan(), totals / weights, 0.0)
                rows = Rows(losses.tolist(), indices, (totals / (summed or 1)).tolist(), part.size)
        found.append((math.inf if math.isnan(whole) else whole, (part, rows)))
    then(max(found, key=lambda each: each[0])[1] if found else None)
