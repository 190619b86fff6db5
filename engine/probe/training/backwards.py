"""Measures each backward pass, and turns it into events."""

import functools
import itertools
import math
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...records.base import Place
from ...records.loop import Backward
from ..compat import nodes, saved
from ..compat.modes import unobserved
from ..graph.saved_bytes import Held, SavedBytes, weight_bytes
from ..graph.saved_counts import SavedCounts
from ..graph.walk import Graph, walk
from ..script.frames import PlaceFinder
from ..tensors.norms import Norms, measure_norms, total
from . import bypass
from .accumulation import PendingBackward
from .events import BackwardFacts, LiveBackward, NestedBackward
from .manual_updates import ManualUpdates
from .parameters import Param, Track, gradients_of, ids_of
from .state import LoopState

# The search for a NaN's origin needs the loss and the saved tensors together. Up to this many bytes
# of them, weights aside, are held until the loss arrives. A pass that saves more is heavy enough to
# wait for its loss on entry.
MAX_HELD_BYTES = 64 << 20
_tracks, _master_of = operator.attrgetter("tracks"), operator.attrgetter("master_of")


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
        self.running: dict[int, LiveBackward] = {}  # by the thread that called it
        self._awaiting_loss: list[tuple[LiveBackward, Held | None]] = []
        self._may_write_weights = False
        self._find_place = PlaceFinder().find
        self._saved = SavedCounts()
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
            optimized = state.catalog.optimized(leaves)
            # A loop from scratch has only leaves that are no parameters.
            params, tensors = (
                (optimized, leaves)
                if optimized
                else self._resolve(self._parameters_among(leaves) or leaves)
            )
            tracks = self._tracks_of(params)
            is_held = all(map(_tracks, params)) and not any(map(_master_of, params))
            if is_held and key[1:] == [*map(id, tensors)]:
                self._last = (key, params, tracks)
        live = [track for track in tracks if not track.bypassed]
        reaches_inputs = len(tensors) < len(leaves)
        return Reach(roots, graph, [*params], [*tensors], live, reaches_inputs, self._find_place())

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
        tracks = dict.fromkeys(itertools.chain.from_iterable(map(_tracks, params)))
        for track in tracks:
            track.reached = True
            self._state.tracks.announce(track)
        return list(tracks)

    @unobserved
    def begin(self, reach: Reach, seeds: Sequence[Any], reevaluation: bool) -> LiveBackward:
        state, graph, place = self._state, reach.graph, reach.place
        step, readback = state.clock.step, state.readback
        pending = PendingBackward(step, None, place, reevaluation, reach.reaches_inputs)
        microbatch = state.clock.microbatch
        facts = BackwardFacts(pending, step, microbatch, place, reach.params, reach.tracks)
        grads = gradients_of(reach.tensors)
        adds = bool(set(map(type, grads)) - {type(None)})
        if adds:
            measure_norms(readback, grads, functools.partial(setattr, facts, "held_norms"))
        reached = (list(reach.tracks), list(reach.params))  # before a nested pass adds to them
        state.scaling.read_loss(facts, reach.roots, seeds, graph.nodes)
        readback.then(self._open, facts, *reached)
        state.clipping.backward_began(facts)
        bypass.backward_began(state, reach.tracks, state.gradients_were_cleared or not adds)
        state.latest_backward, state.gradients_were_cleared = pending, False
        state.unstepped = facts.tracks
        if not reach.tracks:
            state.income.add_step(len(reach.tensors), sum(map(Tensor.numel, reach.tensors)))
        layout = state.sites.learn((place,), reach.params, graph.nodes)
        is_late = readback.is_waiting  # the loss is
        saved_bytes, held = self._saved.count(graph.nodes, layout, state.feed.shapes, is_late)
        thread = threading.get_ident()
        backward = self.running[thread] = LiveBackward(
            facts, thread, reach.roots, graph, layout, saved_bytes, reach.tensors, adds
        )
        if state.batches.unused:
            state.batches.backward_began()
        self._notify("backward_began", backward)
        readback.send()
        is_late = is_late and readback.is_waiting and self._can_hold(backward, held)
        self._awaiting_loss.append((backward, held if is_late else None))
        if not is_late:
            self.await_losses()
        return backward

    def _open(self, facts: BackwardFacts, tracks: list[Track], params: list[Param]) -> None:
        self._state.accumulator.open(facts.pending, tracks, params, facts.held_norms)

    def _can_hold(self, backward: LiveBackward, held: Held) -> bool:
        """A checkpoint shows its block's values only to a search that is ready when it reruns."""
        if self._may_write_weights or backward.layout.checkpoints or backward.saved.blind_spots:
            return False
        if saved.Packed in set(map(type, held.values)):
            return False
        excess = (backward.saved.total or 0) - MAX_HELD_BYTES
        return excess <= 0 or excess <= weight_bytes(held)

    def await_losses(self) -> None:
        """Call it before a pass is over, and before any optimizer writes. Some of the pass is then
        queued behind the loss, so the device stays busy during the wait."""
        self._state.readback.collect()
        while self._awaiting_loss:
            backward, held = self._awaiting_loss.pop(0)
            if held is None:
                self._tell_loss(backward)
            else:
                with saved.standing_in(held):
                    self._tell_loss(backward)

    def _tell_loss(self, backward: LiveBackward) -> None:
        self._state.feed.loss_measured(backward)
        self._notify("loss_measured", backward)

    @unobserved
    def nest(self, outer: LiveBackward, roots: Sequence[Any]) -> NestedBackward:
        """A reentrant checkpoint's parameters are in no graph until it runs its own pass."""
        state, graph, facts = self._state, walk(roots), outer.facts
        known = set(facts.params)
        params, tensors = self._resolve(self._parameters_among(graph.leaves))
        for param, tensor in zip(params, tensors, strict=True):
            if param not in known:
                facts.params.append(param)
                outer.tensors.append(tensor)
        facts.tracks[:] = [track for track in self._tracks_of(facts.params) if not track.bypassed]
        state.readback.then(state.accumulator.extend, facts.pending, list(facts.tracks))
        # Which of the outer graph's checkpoints it is, by how long before the root it was made.
        running = nodes.running_node()
        age = running and nodes.number(outer.graph.nodes[0]) - nodes.number(running)
        layout = state.sites.learn(("nested", facts.place), params, graph.nodes, age)
        nested = NestedBackward(outer, roots, graph, layout)
        self._notify("backward_nested", nested)
        return nested

    @unobserved
    def fail(self, backward: LiveBackward, error: BaseException) -> None:
        self.running.pop(backward.thread, None)
        self.await_losses()
        self._state.readback.then(self._state.accumulator.cancel, backward.facts.pending)
        self._notify("backward_failed", backward, error)

    @unobserved
    def end(self, backward: LiveBackward, has_stepped: bool) -> None:
        """`has_stepped`: an optimizer has, inside the pass."""
        state, facts, readback = self._state, backward.facts, self._state.readback
        self.running.pop(backward.thread, None)
        self.await_losses()
        state.clock.backward_done(facts.tracks)
        state.scaling.backward_ended(facts.tracks)
        is_traced = state.trace_step is not None and 0 <= state.trace_step - facts.step <= 1
        state.sites.backward_ended(is_traced)
        grads = gradients_of(backward.tensors)
        grad_ids = list(map(id, grads))
        # Gradients that vanish with no step may have been applied by a hook of the script's.
        self._may_write_weights = not has_stepped and set(grad_ids) == {id(None)}
        readback.then(state.accumulator.note_gradients, facts.tracks, facts.params, grad_ids)
        self._notify("backward_ended", backward)
        self._manual_updates.backward_ended(backward)
        done = functools.partial(self._report, facts, backward.saved, state.clock.now_s())
        measure_norms(readback, grads, done)
        # With a track, the drain comes before its step.
        if state.stops_at_faults and not (facts.tracks and math.isfinite(facts.loss or 0.0)):
            readback.drain()

    def _report(self, facts: BackwardFacts, kept: SavedBytes, time_s: float, norms: Norms) -> None:
        norms = self._state.scaling.unscaled_norms(facts, norms)
        grad_norm, ids = total(norms), ids_of(facts.params)
        facts.grad_norm = grad_norm
        self._state.scaling.send(
            facts,
            Backward(
                step=facts.step,
                microbatch=facts.microbatch,
                loss=facts.loss,
                grad_norm=grad_norm,
                saved_bytes=kept.total,
                saved_at_least=bool(kept.blind_spots),
                saved_estimated=kept.is_estimate,
                tracks=ids_of(facts.tracks),
                loss_scale=facts.scale,
                time_s=time_s,
                params=ids,
                grad_norms=norms,
            ),
        )
        facts.pending.params = set(itertools.compress(ids, norms))
        facts.pending.is_spoilt |= not math.isfinite(grad_norm or 0.0)
        self._notify("backward_measured", facts)
