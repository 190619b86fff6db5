"""Sees each backward pass, and measures it."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ...records.loop import Backward
from ..collector import collect_before_walk, without_collector
from ..compat.state import in_backward, is_recording, never_compiled, transparent
from ..graph.walk import walk
from ..script.frames import hide_our_frames, user_place
from ..tensors.norms import Norms, measure_norms, readable, total
from .catalog import Param
from .check import BackwardPass
from .tracks import Track

if TYPE_CHECKING:
    from ..session import Probe

_NONE = type(None)


class Backwards:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._last: tuple[list[Any], list[Param], list[Track]] = ([], [], [])
        self._last_nodes = 0
        self._cruising: tuple[Any, Any] = (None, None)
        self._open: dict[int, BackwardPass] = {}  # by thread

    def install(self) -> None:
        run = torch.autograd._engine_run_backward

        @functools.wraps(run)
        @transparent
        def _engine_run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return run(roots, *args, **kwargs)
            backward = None
            try:
                if kwargs.get("accumulate_grad"):
                    backward = self._enter(roots, args[3] if len(args) > 3 else ())
                result = run(roots, *args, **kwargs)
                if backward:
                    finished, backward = backward, None
                    self._leave(finished)
                return result
            except BaseException as error:
                hide_our_frames(error)
                if backward:
                    self._fail(backward, error)
                raise

        self._probe.patches.set(torch.autograd, "_engine_run_backward", _engine_run_backward)

    @never_compiled
    def _enter(self, roots: Sequence[Any], inputs: Sequence[Any]) -> BackwardPass | None:
        probe = self._probe
        if not probe.active:
            return None
        if in_backward():
            probe.guarded(None, self._nest, roots)
            return None
        if (cruise := probe.cruise) is not None:
            here = not inputs and cruise.thread == threading.get_ident()
            if here and probe.guarded(cruise.owner, cruise.begin_backward, roots):
                self._cruising = (cruise, cruise.pending)
                probe.stepper.before_next_step()
                probe.clock.begin_step()
                return cruise.pending
            probe.end_cruise()
        if is_recording():
            probe.unchecked("capture", "steps captured in a CUDA graph, and their replays")
            return None
        collect_before_walk(self._last_nodes)
        return without_collector(self._open_pass, roots, inputs)

    def _open_pass(self, roots: Sequence[Any], inputs: Sequence[Any]) -> BackwardPass | None:
        probe = self._probe
        backward: BackwardPass | None = probe.guarded(None, self._describe, roots, inputs)
        if backward:
            probe.enter_step(probe.clock.backward_begins_step(backward.params, backward.tracks))
            if not probe.guarded(None, self._begin, backward):
                return None
            self._open[threading.get_ident()] = backward
            self._last_nodes = len(backward.graph.nodes)
            backward.graph.nodes = backward.graph.nodes[:1]
        return backward

    def _describe(self, roots: Sequence[Any], inputs: Sequence[Any]) -> BackwardPass:
        probe = self._probe
        probe.connect()
        probe.tracks.settle()
        graph = walk(roots)
        leaves = graph.leaves
        if inputs:
            wanted = {id(item) for item in inputs}
            leaves = [leaf for leaf in leaves if id(leaf) in wanted]
        # While optimizers hold them all, the same ids are the same parameters.
        key = [probe.tracks.version, *map(id, leaves)]
        known, params, tracks = self._last
        tensors = leaves
        if key != known:
            tensors = self._parameters_among(leaves)
            params, tensors = self._resolve(tensors or leaves)  # a loop from scratch has no others
            tracks = self._tracks_of(params)
            if all(p.tracks and not p.master_of for p in params) and key[1:] == [*map(id, tensors)]:
                self._last = (key, params, tracks)
        reaches_inputs = len(tensors) < len(leaves)
        live = [track for track in tracks if not track.bypassed]
        return BackwardPass(
            list(roots), graph, list(params), list(tensors), live, user_place(), reaches_inputs
        )

    def _parameters_among(self, leaves: list[Tensor]) -> list[Tensor]:
        find = self._probe.catalog.find
        return [
            leaf
            for leaf in leaves
            if isinstance(leaf, torch.nn.Parameter)
            or ((param := find(leaf)) is not None and (param.tracks or param.owner))
        ]

    def _resolve(self, tensors: list[Tensor]) -> tuple[list[Param], list[Tensor]]:
        catalog = self._probe.catalog
        if "torch.distributed.fsdp" in sys.modules:
            tensors = catalog.shards_for(tensors)
        params = catalog.resolve(tensors)
        claimed = self._probe.tracks.claim(params, tensors)
        loose = [(p, t) for p, t in zip(claimed, tensors, strict=True) if not p.tracks]
        catalog.announce([param for param, _ in loose], [tensor for _, tensor in loose])
        return claimed, tensors

    def _tracks_of(self, params: list[Param]) -> list[Track]:
        tracks = {track: None for param in params for track in param.tracks}
        for track in tracks:
            track.reached = True
            self._probe.tracks.announce(track)
        return list(tracks)

    def _begin(self, backward: BackwardPass) -> bool:
        probe = self._probe
        backward.step, backward.microbatch = probe.clock.step, probe.clock.microbatch
        backward.reevaluation = probe.updates.is_reevaluating
        scalars: list[Any] = list(map(_scalar, backward.roots))
        scale = probe.scaling.scale_of(backward.graph)
        scalars = [] if _NONE in map(type, scalars) else scalars

        def loss_arrived(numbers: list[float]) -> None:
            backward.scale = probe.scaling.scale = None if scale is None else numbers.pop()
            if numbers:
                backward.loss = sum(numbers) / (backward.scale or 1.0)

        probe.readback.numbers(scalars if scale is None else [*scalars, scale], loss_arrived)
        grads = [tensor.grad for tensor in backward.tensors]
        if set(map(type, grads)) - {_NONE}:
            measure_norms(probe.readback, grads, functools.partial(setattr, backward, "held_norms"))
        probe.readback.flush()
        probe.scaling.unscaled.clear()
        self._show(backward)
        return True

    def _nest(self, roots: Sequence[Any]) -> None:
        """A reentrant checkpoint's parameters are in no graph until it runs its own pass."""
        # On an accelerator that pass runs on one of autograd's threads.
        backward = self._open.get(threading.get_ident()) or next(iter(self._open.values()), None)
        if backward is None:
            return
        graph = walk(roots)
        known = set(backward.params)
        for param, tensor in zip(*self._resolve(self._parameters_among(graph.leaves)), strict=True):
            if param not in known:
                backward.params.append(param)
                backward.tensors.append(tensor)
        backward.tracks = [t for t in self._tracks_of(backward.params) if not t.bypassed]
        if backward.feed:
            self._probe.feeds.extend(backward.feed, backward.tracks)
        self._probe.notify("nested_backward", backward, graph)

    @never_compiled
    def _fail(self, backward: BackwardPass, error: BaseException) -> None:
        self._open.pop(threading.get_ident(), None)
        self._cruising = (None, None)
        self._probe.end_cruise()
        if backward.feed:
            self._probe.guarded(None, self._probe.feeds.cancel, backward.feed)
        self._probe.guarded(None, self._probe.notify, "backward_failed", backward, error)

    @never_compiled
    def _leave(self, backward: BackwardPass) -> None:
        probe, (cruise, taken) = self._probe, self._cruising
        if backward is taken:
            self._cruising = (None, None)
            probe.guarded(cruise.owner, cruise.end_backward, backward)
        else:
            self._open.pop(threading.get_ident(), None)
            probe.guarded(None, self._measure, backward)
        if not probe.cruise or probe.stepper.counts_backwards:  # or else the step is moments away
            probe.checkpoint("backward")

    def take_over(self, backward: BackwardPass) -> None:
        """From a cruise, which has found something amiss once the pass had run."""
        backward.place = user_place()
        self._show(backward)
        self._measure(backward)

    def show_late(self, backward: BackwardPass, grads: list[Tensor]) -> None:
        """One that a cruise has recorded, and that no routine step has followed."""
        self._show(backward)
        self._probe.feeds.note_gradients(backward, grads)
        self._probe.notify("after_backward", backward)
        self._show_norms(backward)

    def _show(self, backward: BackwardPass) -> None:
        backward.feed = self._probe.feeds.open(backward)
        self._probe.notify("before_backward", backward)

    def _show_norms(self, backward: BackwardPass) -> None:
        if backward.feed:
            reached = itertools.compress(backward.params, backward.grad_norms)
            backward.feed.params = {param.id for param in reached}
        self._probe.notify("backward_measured", backward)

    def _measure(self, backward: BackwardPass) -> None:
        probe = self._probe
        probe.clock.backward_done(backward.tracks)
        grads = [tensor.grad for tensor in backward.tensors]
        probe.feeds.note_gradients(backward, grads)
        probe.notify("after_backward", backward)
        backward.roots = backward.graph.roots = backward.graph.nodes = []  # the script's to free
        done = functools.partial(self._report, backward, probe.clock.now_s())
        probe.gradients.measure(backward.params, grads, done, remember=True)

    def _report(self, backward: BackwardPass, time_s: float, norms: Norms) -> None:
        probe, scale = self._probe, backward.scale
        if scale:
            norms = [None if norm is None else norm / scale for norm in norms]
        backward.grad_norms = norms
        record = Backward(
            step=backward.step,
            microbatch=backward.microbatch,
            loss=backward.loss,
            grad_norm=total(norms),
            saved_bytes=backward.graph.saved_bytes,
            saved_at_least=bool(backward.graph.blind_spots),
            tracks=[track.id for track in backward.tracks],
            loss_scale=scale,
            time_s=time_s,
            params=[param.id for param in backward.params],
            grad_norms=norms,
        )
        probe.emit(record)
        self._show_norms(backward)
        if probe.stepper.condition:
            names = ("step", "loss", "grad_norm", "saved_bytes")
            probe.stepper.test_condition({name: getattr(record, name) for name in names})


def _scalar(root: Any) -> Tensor | None:
    tensor = readable(root) if isinstance(root, Tensor) else None
    return None if tensor is None or tensor.numel() != 1 or tensor.is_complex() else tensor
