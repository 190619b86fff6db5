"""Runs a capsule's step in a script that has just started, says what came of it, and ends there.

It changes the script's state, as no check may. It listens like one, and wraps the calls whose
arguments it replaces, outside the probe's own wrappers.
"""

import functools
import inspect
import math
import threading
from typing import Any

import torch
from torch import nn

from ...records.autograd import NonFinite
from ...records.capsule_file import CapsuleError
from ...records.capsules import Replayed
from ..compat.modes import in_backward, is_recording, unobserved
from ..compat.patches import Observer, Patches, argument, is_wrapper
from ..control.connection import Connection
from ..control.safe_points import SafePoints
from ..script.frames import frames_of, users
from ..training.check import Check
from ..training.context import Context
from ..training.events import Exit, LiveBackward, LiveStep, StepFacts
from ..training.guard import describe_failure
from ..training.parameters import Track
from ..training.state import LoopState
from . import evidence
from .outcome import Result, outcome
from .player import Player

_SOUGHT = 4 * evidence.MAX_TENSORS  # saved tensors, among which to find those of the original


class _Thread(threading.local):
    depth = 0  # of module calls
    is_in_loss = False


class Replay(Check):
    name = "replay"

    def __init__(
        self,
        context: Context,
        state: LoopState,
        connection: Connection,
        patches: Patches,
        safe_points: SafePoints,
    ) -> None:
        super().__init__(context)
        self._state, self._safe_points, self._thread = state, safe_points, _Thread()
        self._player: Player | None = None  # read at the first call: a launcher makes none
        self._results: list[Result] = []
        self._is_bad = self._has_updated = self._has_told = self._is_over = False
        connection.awaited[NonFinite] = functools.partial(context.later, self._non_finite)
        patches.observe(nn.Module, "__call__", Observer(self._enter, self._leave, self._leave))
        patches.observe(torch.amp.GradScaler, "scale", Observer(self._set_scale))
        for name, function in list(vars(nn.functional).items()):
            if is_wrapper(function):  # a loss function, whose target the capsule may hold
                enter = functools.partial(self._enter_loss, inspect.signature(function))
                patches.observe(nn.functional, name, Observer(enter, self._left, self._left))

    def _enter(self, args: list[Any], kwargs: dict[str, Any]) -> bool:
        is_seen = not (in_backward() or is_recording() or torch.utils.data.get_worker_info())
        if is_seen and not self._thread.depth:
            if not self._is_over:
                self._called(args, kwargs)
            if self._is_over:
                self._safe_points.reach("script")
        self._thread.depth += 1
        return True

    def _leave(self, *_: Any) -> None:
        self._thread.depth -= 1

    def _called(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        module, grad_enabled = args[0], torch.is_grad_enabled()
        try:
            player = self._player = self._player or unobserved(Player)(self._state, self._path)
        except CapsuleError as error:
            self._end(str(error))
            return
        try:
            if not player.has_begun:
                if not unobserved(player.is_start)(module, grad_enabled):
                    return
                unobserved(player.begin)(module)
            if player.is_through:
                if grad_enabled or self._has_updated:
                    self._end()
            elif grad_enabled and player.is_another_batch(module):
                self._end("the script went on to another batch with no backward")
            else:
                unobserved(player.feed)(module, grad_enabled, args, kwargs)
        except Exception as error:
            self._end(f"the capsule does not fit this script ({describe_failure(error)})")

    def _enter_loss(self, signature: Any, args: list[Any], kwargs: dict[str, Any]) -> bool | None:
        player, thread = self._playing, self._thread
        if not player or thread.is_in_loss or in_backward() or is_recording():
            return None
        thread.is_in_loss = True
        names = list(signature.parameters)
        at = names.index("target") if "target" in names else len(args)
        target = unobserved(player.target)(argument(args, kwargs, at, "target"), thread.depth > 0)
        if at < len(args):
            args[at] = target
        elif "target" in kwargs:
            kwargs["target"] = target
        return True

    def _left(self, *_: Any) -> None:
        self._thread.is_in_loss = False

    def _set_scale(self, args: list[Any], _: Any) -> None:
        player, scaler = self._playing, args[0]
        kept = player.microbatches[player.done] if player else {}
        if kept.get("by_grad_scaler") and kept["scale"] and scaler.is_enabled():
            # It is written in place, and the graph of an earlier loss may have saved it.
            if (state := scaler.state_dict())["scale"] != kept["scale"]:
                scaler.load_state_dict(state | {"scale": kept["scale"]})

    @property
    def _path(self) -> str:
        return self.context.settings.replay or ""

    @property
    def _playing(self) -> Player | None:
        player = self._player
        return player if player and player.has_begun and not player.is_through else None

    @property
    def _is_through(self) -> bool:
        return self._player is not None and self._player.is_through

    def loss_measured(self, backward: LiveBackward) -> None:
        facts, player = backward.facts, self._player
        if player and facts.step > player.header.step:
            self._end(self._why_cut_short())
        elif player := self._playing:
            is_wanted = player.microbatches[player.done]["evidence"]
            found = evidence.of_graph(backward.graph.nodes, _SOUGHT) if is_wanted else []
            self._results.append(Result(facts.loss, facts.scale, found))
            self._is_bad |= not math.isfinite(facts.loss or 0.0)
            player.backward_done()

    def step_began(self, step: LiveStep) -> None:
        if self._player and self._player.has_begun:
            self._player.restorer.load_optimizers()  # one may have been built within the step

    def step_measured(self, facts: StepFacts) -> None:
        self._has_updated = self._is_through
        if self._is_through and self.loop.step_looks_complete:
            self._end()

    def step_skipped(self, track: Track, scale: float | None) -> None:
        if self._is_through:
            self._is_bad |= (scale or 1.0) <= 1  # no scale explains that overflow
            self._end()

    def _non_finite(self, record: NonFinite) -> None:
        is_of_the_step = not record.scaled and record.reached != "evaluation"
        if self._player and self._player.has_begun and is_of_the_step:
            self._is_bad = True
            if self._is_through:  # before the dashboard pauses at the error
                self._tell()

    def script_ended(self, ending: Exit) -> None:
        player = self._playing
        if player and self._is_bad and not player.microbatches[player.done]["has_backward"]:
            frames = [frame for frame, _ in users(frames_of(ending.traceback))]
            self._results.append(Result(None, None, evidence.of_frames(frames, _SOUGHT)))
            player.backward_done()
        if self._player:
            self._tell(self._why_cut_short())

    def _why_cut_short(self) -> str:
        player = self._player
        if player is None or player.is_through:
            return ""
        if player.has_begun:
            return f"the step ended after {player.done} of its {len(player.microbatches)} backwards"
        line = f" at line {site[0]}" if (site := player.first_call["site"]) else ""
        return f"the script never called a {player.model_kind} like the capsule's{line}"

    def _end(self, why_not: str = "") -> None:
        self._is_over = True
        self._tell(why_not)
        self._safe_points.end_soon(why_not or f"replayed step {self._step}")

    @property
    def _step(self) -> int:
        return self._player.header.step if self._player else self.context.settings.trace_step or 0

    def _tell(self, why_not: str = "") -> None:
        if self._has_told:
            return
        self._has_told = True
        if self._player is None:
            self.context.emit(Replayed(step=self._step, match="none", why_not=why_not))
        else:
            world_size = self.loop.world_size
            self.context.emit(
                outcome(self._player, self._results, self._is_bad, why_not, world_size)
            )
