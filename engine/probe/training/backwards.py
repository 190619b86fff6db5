"""Measures each backward pass, and turns it into events."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...records.base import Place
from ...records.loop import Backward
from ..compat import nodes
from ..compat.modes import unobserved
from ..graph.saved_bytes import SavedBytes, count_saved
from ..graph.walk import Graph, walk
from ..script.frames import user_place
from ..tensors.norms import Norms, measure_norms, total
from ..tensors.readable import scalar
from . import bypass
from .accumulation import PendingBackward
from .events import BackwardFacts, LiveBackward, NestedBackward
from .manual_updates import ManualUpdates
from .parameters import Param, Track
from .state import LoopState


class Reach(NamedTuple):
    """What a pass that is about to run will give gradients to."""

    roots: Sequence[Any]
    graph: Graph
    params: list[Param]
    tensors: list[Tensor]
    tracks: list[Track]
    reaches_inputs: bool
    place: Place | None


class Backwards:
    def __init__(self, state: LoopState, notify: Callable[..., None]) -> None:
        self._state, self._notify = state, notify
        self._manual_updates = ManualUpdates(state)
        self._last: tuple[list[int], list[Param], list[Track]] = ([], [], [])

    @unobserved
    def reach_of(self, roots: Sequence[Any], inputs: Sequence[Any]) -> Reach:
        state = self._state
        state.outbox.connect()
        state.tracks.settle()
        graph = walk(roots)
        leaves = graph.leaves
        if inputs:
            wanted = {id(item) for item in inputs}
            leaves = [leaf for leaf in leaves if id(leaf) in wanted]
        # While optimizers hold them all, the same ids are the same parameters.
        key = [state.tracks.version, *map(id, leaves)]
        known, params, tracks = self._last
        tensors = leaves
        if key != known:
            tensors = self._parameters_among(leaves)
            params, tensors = self._resolve(tensors or leaves)  # a loop from scratch has no others
            tracks = self._tracks_of(params)
            if all(p.tracks and not p.master_of for p in params) and key[1:] == [*map(id, tensors)]:
                self._last = (key, params, tracks)
        live = [track for track in tracks if not track.bypassed]
        reaches_inputs = len(tensors) < len(leaves)
        return Reach(roots, graph, [*params], [*tensors], live, reaches_inputs, user_place())

    def _parameters_among(self, leaves: list[Tensor]) -> list[Tensor]:
        find = self._state.catalog.find
        return [
            leaf
            for leaf in leaves
            if isinstance(leaf, torch.nn.Parameter)
            or ((param := find(leaf)) is not None and (param.tracks or param.owner))
        ]

    def _resolve(self, tensors: list[Tensor]) -> tuple[list[Param], list[Tensor]]:
        catalog = self._state.catalog
        if "torch.distributed.fsdp" in sys.modules:
            tensors = catalog.shards_for(tensors)
        claimed = self._state.tracks.claim(catalog.resolve(tensors), tensors)
        loose = [(p, t) for p, t in zip(claimed, tensors, strict=True) if not p.tracks]
        catalog.announce([param for param, _ in loose], [tensor for _, tensor in loose])
        return claimed, tensors

    def _tracks_of(self, params: list[Param]) -> list[Track]:
        tracks = {track: None for param in params for track in param.tracks}
        for track in tracks:
            track.reached = True
            self._state.tracks.announce(track)
        return list(tracks)

    @unobserved
    def begin(self, reach: Reach, reevaluation: bool) -> LiveBackward:
        state, graph, place = self._state, reach.graph, reach.place
        loss, scale, held_norms = self._read(reach)
        state.scaling.scale = scale
        state.scaling.unscaled.clear()
        pending = PendingBackward(state.clock.step, loss, place, reevaluation, reach.reaches_inputs)
        state.accumulator.open(pending, reach.tracks, reach.params, held_norms)
        bypass.backward_began(state, reach.tracks)
        if not reach.tracks:
            state.income.add_step(len(reach.tensors), sum(map(Tensor.numel, reach.tensors)))
        call = (place, reach.params[0].id if reach.params else None)
        backward = LiveBackward(
            pending=pending,
            step=pending.step,
            microbatch=state.clock.microbatch,
            place=place,
            roots=reach.roots,
            graph=graph,
            layout=state.sites.learn(call, graph.nodes),
            saved=count_saved(graph.nodes),
            params=reach.params,
            tensors=reach.tensors,
            tracks=reach.tracks,
            loss=loss,
            scale=scale,
            held_norms=held_norms,
        )
        self._notify("backward_began", backward)
        return backward

    def _read(self, reach: Reach) -> tuple[float | None, float | None, Norms | None]:
        """The loss, its scale and the norms of the gradients so far. It waits for the device."""
        readback, scaled = self._state.readback, self._state.scaling.find(reach.graph.nodes)
        roots: list[Any] = list(map(scalar, reach.roots))
        roots = [] if any(root is None for root in roots) else roots
        factors = [factor for factor in scaled or () if factor is not None]
        numbers: list[float] = []
        held: list[Norms] = []
        readback.numbers([*roots, *factors], numbers.extend)
        grads = [tensor.grad for tensor in reach.tensors]
        if set(map(type, grads)) - {type(None)}:
            measure_norms(readback, grads, held.append)
        readback.flush()
        loss: float | None = sum(numbers[: len(roots)]) if roots else None
        scale, unscaled = numbers[len(roots)] if factors else None, numbers[len(roots) + 1 :]
        if loss is not None and scale:
            loss /= scale
            if math.isinf(loss) and unscaled and math.isfinite(unscaled[0]):
                overflowed = abs(unscaled[0] * scale) > torch.finfo(roots[0].dtype).max
                loss = None if overflowed else loss  # only GradScaler's own product did
        return loss, scale, held[0] if held else None

    @unobserved
    def nest(self, outer: LiveBackward, roots: Sequence[Any]) -> NestedBackward:
        """A reentrant checkpoint's parameters are in no graph until it runs its own pass."""
        state, graph = self._state, walk(roots)
        known = set(outer.params)
        for param, tensor in zip(*self._resolve(self._parameters_among(graph.leaves)), strict=True):
            if param not in known:
                outer.params.append(param)
                outer.tensors.append(tensor)
        outer.tracks[:] = [track for track in self._tracks_of(outer.params) if not track.bypassed]
        state.accumulator.extend(outer.pending, outer.tracks)
        # Which of the outer graph's checkpoints it is, by how long before the root it was made.
        running = nodes.running_node()
        age = running and nodes.number(outer.graph.nodes[0]) - nodes.number(running)
        nested = NestedBackward(
            outer, roots, graph, state.sites.learn((outer.layout, age), graph.nodes)
        )
        self._notify("backward_nested", nested)
        return nested

    @unobserved
    def fail(self, backward: LiveBackward, error: BaseException) -> None:
        self._state.accumulator.cancel(backward.pending)
        self._notify("backward_failed", backward, error)

    @unobserved
    def end(self, backward: LiveBackward) -> None:
        state = self._state
        state.clock.backward_done(backward.tracks)
        is_traced = state.trace_step is not None and 0 <= state.trace_step - backward.step <= 1
        state.sites.backward_ended(backward.layout, is_traced)
        grads = [tensor.grad for tensor in backward.tensors]
        state.accumulator.note_gradients(backward.tracks, backward.params, grads)
        self._notify("backward_ended", backward)
        self._manual_updates.backward_ended(backward)
        facts = BackwardFacts(
            pending=backward.pending,
            step=backward.step,
            microbatch=backward.microbatch,
            place=backward.place,
            params=backward.params,
            tracks=backward.tracks,
            loss=backward.loss,
            scale=backward.scale,
            held_norms=backward.held_norms,
            grad_norms=[],
        )
        done = functools.partial(self._report, facts, backward.saved, state.clock.now_s())
        measure_norms(state.readback, grads, done)

    def _report(self, facts: BackwardFacts, saved: SavedBytes, time_s: float, norms: Norms) -> None:
        if scale := facts.scale:
            norms = [None if norm is None else norm / scale for norm in norms]
        facts.grad_norms.extend(norms)
        grad_norm = total(norms)
        self._state.outbox.emit(
            Backward(
                step=facts.step,
                microbatch=facts.microbatch,
                loss=facts.loss,
                grad_norm=grad_norm,
                saved_bytes=saved.total,
                saved_at_least=bool(saved.blind_spots),
                tracks=[track.id for track in facts.tracks],
                loss_scale=scale,
                time_s=time_s,
                params=[param.id for param in facts.params],
                grad_norms=norms,
            )
        )
        facts.pending.params = {param.id for param in itertools.compress(facts.params, norms)}
        facts.pending.is_spoilt |= not math.isfinite(grad_norm or 0.0)
        self._notify("backward_measured", facts)
