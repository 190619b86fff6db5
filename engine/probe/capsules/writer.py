"""Writes a capsule: as much of the step as can still be had, fits, and leaves the disk room."""

import math
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor

from ...records.batches import BatchContents
from ...records.capsule_file import SUFFIX, CapsuleHeader, write_capsule
from ...records.capsules import Capsule, CapsuleKind
from ...records.commands import Settings
from ...records.spikes import Spike
from ..control.connection import Connection
from ..script.process_start import process_start
from ..training import rows
from ..training.events import LiveBackward
from ..training.guard import describe_failure
from ..training.state import LoopState
from . import sources
from .body import Body
from .contents import Contents
from .held import ARGUMENTS, TARGETS, Microbatch, still_there
from .tape import Tape

MAX_BYTES = 1 << 30  # of one capsule, unless `--capsules full` was asked for
# The script's own checkpoints come first, and the other ranks of this machine may be writing too.
FREE_BYTES, FREE_TIMES, MAX_WRITERS = 1 << 30, 4, 8


class NotKept(Exception):
    """Its text says why, as a clause."""


class Writer:
    def __init__(
        self, state: LoopState, settings: Settings, connection: Connection, tape: Tape
    ) -> None:
        self._state, self._settings, self._connection = state, settings, connection
        self._tape, self._started_at = tape, time.time()

    def write_error(
        self,
        step: int,
        frames: Sequence[FrameType],
        backward: LiveBackward | None = None,
        was_bad: bool = True,
        is_written: bool = False,
    ) -> None:
        """`backward` is given while its loss is measured. `is_written`: the weights have been."""
        with_gradients = backward is not None and self._has_carried_gradients(backward)
        known = {"was_bad": was_bad, "is_written": is_written, "with_gradients": with_gradients}
        self._write(step, "error", frames, self._settings.capsules != "batch", None, **known)

    def write_spike(self, spike: Spike, frames: Sequence[FrameType]) -> None:
        self._write(spike.step, "spike", frames, self._settings.capsules == "full", spike)

    def _has_carried_gradients(self, backward: LiveBackward) -> bool:
        """The step began with gradients, and its first pass has not yet added to them."""
        is_first = len(self._tape.microbatches) == 1 and any(backward.facts.held_norms or ())
        return is_first and all(map(self._state.readback.is_at_hand, backward.tensors))

    def _write(
        self,
        step: int,
        cause: Literal["error", "spike"],
        frames: Sequence[FrameType],
        wants_all: bool,
        spike: Spike | None,
        **known: bool,
    ) -> None:
        outcome: dict[str, Any] = {}
        began_s = self._state.clock.unpaused_s()
        try:
            microbatches = [each for each in self._tape.microbatches if each.step == step]
            if not any(microbatch.calls for microbatch in microbatches):
                raise NotKept("no call of a model was seen in that step, or it was long over")
            contents = Contents(self._state, self._tape, microbatches)
            device = next(model.device.type for model in contents.models if model.device)
            header = {"step": step, "device": device, "batch": self._pane(microbatches, spike)}
            try:
                if wants_all:
                    body = self._full(contents, microbatches, frames, **known)
                    outcome |= self._save("full", cause, header, body)
            except NotKept as why:
                outcome["why_not"] = str(why)
            if "kind" not in outcome:
                body = self._fitting(Body(contents.batch()), "its batch takes")
                outcome |= self._save("batch", cause, header, body)
        except NotKept as why:
            outcome["why_not"] = str(why)
        except Exception as error:
            outcome["why_not"] = f"writing it failed ({describe_failure(error)})"
        self._state.clock.paused_s += self._state.clock.unpaused_s() - began_s
        if outcome.get("kind") == "full":
            self._connection.emit(process_start())
        self._connection.emit(Capsule(step=step, cause=cause, **outcome))

    def _full(
        self,
        contents: Contents,
        microbatches: list[Microbatch],
        frames: Sequence[FrameType],
        was_bad: bool = False,
        is_written: bool = False,
        with_gradients: bool = False,
    ) -> Body:
        if contents.is_sharded():
            raise NotKept("the weights are sharded across ranks, or are no plain tensors")
        clock, last = self._state.clock, microbatches[-1]
        is_first = last.step == microbatches[0].updates == 0  # so a replay has the same weights
        tree = contents.step() | {"sources": sources.checksums(frames, self._started_at)}
        tree |= {"was_bad": was_bad, "is_first": is_first}
        if is_written or clock.optimizer_steps != last.updates or clock.step > last.step:
            if is_first:
                return self._fitting(Body(tree), "its batch takes")
            if clock.step > last.step and last.facts and last.facts.tracks:
                raise NotKept(
                    "the accelerator's gradients arrived after the update had written the "
                    "weights, and only --capsules full waits for them"
                )
            raise NotKept("the update had already written the weights")
        try:
            whole = Body(tree | contents.state(frames, with_gradients, is_lean=False))
            return self._fitting(whole, "the step takes")
        except NotKept:
            lean = Body(tree | contents.state(frames, with_gradients, is_lean=True))
            return self._fitting(lean, "the trained weights and the batch take")

    def _fitting(self, body: Body, subject: str) -> Body:
        size = f"{subject} {math.ceil(body.size_bytes / 2**20):,} MiB"
        if body.size_bytes > MAX_BYTES and self._settings.capsules != "full":
            raise NotKept(f"{size}, and only --capsules full allows over {MAX_BYTES >> 20:,} MiB")
        folder = Path(self._settings.capsule_folder or "")
        free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
        writers = min(self._connection.world_size, MAX_WRITERS)
        if free < FREE_BYTES + FREE_TIMES * writers * body.size_bytes:
            raise NotKept(f"{size}, and the disk has only {free >> 20:,} MiB free")
        return body

    def _save(self, kind: CapsuleKind, cause: str, known: Any, body: Body) -> dict[str, Any]:
        connection, folder = self._connection, Path(self._settings.capsule_folder or "")
        header = CapsuleHeader(
            kind=kind,
            rank=connection.rank,
            world_size=connection.world_size,
            torch_version=str(torch.__version__),
            seed=self._settings.seed,
            body_bytes=body.size_bytes,
            **known,
        )
        # Scripts that a launcher runs in turn share the folder, and each counts from step 0.
        path = folder / f"step-{header.step}-rank-{header.rank}-{cause}-{os.getpid()}{SUFFIX}"
        try:
            for each in reversed([p for p in (folder, *folder.parents) if not p.exists()]):
                each.mkdir(0o700, exist_ok=True)
            size_bytes = write_capsule(str(path), header, body)
        except OSError as error:
            raise NotKept(f"{folder} cannot be written to ({error.strerror})") from None
        return {"kind": kind, "path": str(path), "size_bytes": size_bytes}

    def _pane(self, microbatches: list[Microbatch], spike: Spike | None) -> BatchContents:
        """Only under a dashboard does the feed hold the rows' own losses."""
        from ..control.batch_rows import batch_contents

        feed, step = self._state.feed, microbatches[0].step
        held = [each for each in feed.held if each.step == step] or [
            rows.Microbatch(step, each.facts.microbatch if each.facts else 0, None, None, parts, [])
            for each in microbatches
            if (parts := _parts(each))
        ]
        blamed = [(spike.microbatch, row) for row in spike.rows] if spike else []
        try:
            return batch_contents(feed, 0, held, blamed, may_run_script=False)
        except Exception as error:
            return BatchContents(
                request=0, error=f"Cannot read the batch: {describe_failure(error)}"
            )


def _parts(microbatch: Microbatch) -> list[rows.Part]:
    named: dict[int, tuple[str, Tensor]] = {}
    for call in microbatch.calls:
        for (root, *keys), value in still_there(call.held).items():
            if root in (ARGUMENTS, TARGETS) and isinstance(value, Tensor) and value.dim():
                name = "target" if root == TARGETS else ".".join(map(str, keys))
                named[value.data_ptr()] = (name, value.detach().cpu())
    inputs = list(named.values())
    return [rows.Part(len(inputs[0][1]), inputs, [])] if inputs else []
