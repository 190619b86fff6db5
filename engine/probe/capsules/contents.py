"""Gathers what a capsule holds of a step. It is a tree of plain values, by name."""

from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..compat.tensors import is_in_flat_parameter
from ..script.variables import MISSING
from ..tensors.readback import Readback
from ..training.parameters import Track, gradients_of
from ..training.state import LoopState
from . import sources
from .body import can_store
from .held import ARGUMENTS, TARGETS, Call, Microbatch, still_there
from .models import Model, buffers_in, optimizers_of, shapes_of, weights_of
from .slots import Path, Slots, is_generator_state, slots_in, token_of, value_now
from .tape import Tape
from .variables import frame_roots, optimizer_roots

# A variable's tensor that is larger than this and has never changed is a data set.
MAX_STEADY_BYTES = 1 << 20
MAX_LEAN_BYTES = 16 << 20  # of a variable or buffer, in a capsule that has to save room


class Contents:
    def __init__(self, state: LoopState, tape: Tape, microbatches: Sequence[Microbatch]) -> None:
        self._state, self._variables = state, tape.variables
        self._microbatches = microbatches
        calls = [call for microbatch in microbatches for call in microbatch.calls]
        self.models = list(dict.fromkeys(call.model for call in calls))
        self._parts = {name: part for m in self.models for name, part in m.parts().items()}
        reached = {track for each in microbatches if each.facts for track in each.facts.tracks}
        optimizers = optimizers_of(state.tracks).items()
        is_cut = microbatches[-1].facts is None
        self._tracks = {name: track for name, track in optimizers if track in reached or is_cut}

    def is_sharded(self) -> bool:
        """Gathering the shards would take a collective, which the other ranks would not join."""
        modules = (type(model.module()).__module__ for model in self.models)
        if any(name.startswith(("deepspeed.", "torch.distributed.fsdp")) for name in modules):
            return True
        params = [param for track in self._tracks.values() for param in track.params]
        if any(param.info and len(param.info.shard_ranks) > 1 for param in params):
            return True
        trained = (tensor for track in self._tracks.values() for tensor in track.tensors())
        return any(is_in_flat_parameter(tensor) or not can_store(tensor) for tensor in trained)

    def batch(self) -> dict[str, Any]:
        return {"microbatches": list(map(self._microbatch, self._microbatches))}

    def step(self) -> dict[str, Any]:
        """All that the script would not come to by itself, if this were its first step."""
        models = {
            model.key: (model.kind, shapes_of(w for _, w in weights_of(model.parts())))
            if model.module() is not None
            else (model.kind, None)
            for model in self.models
        }
        return {**self.batch(), "models": models}

    def state(self, frames: Sequence[FrameType], with_gradients: bool, is_lean: bool) -> Any:
        """A lean one leaves out what a script loads again, and what only the update needs."""
        weights = list(weights_of(self._parts))
        roots = frame_roots(frames) | optimizer_roots(self._state.tracks) | self._parts
        copied = {path for model in self.models for path in model.copied}
        found = {
            path: value
            for path, value in slots_in(roots)
            if path not in self._variables.volatile and path not in copied
        }
        values, steady = self._sorted(found)
        limit = MAX_LEAN_BYTES if is_lean else float("inf")
        return {
            "weights": {p: w for p, w in weights if w.requires_grad or not is_lean},
            "requires_grad": {path: weight.requires_grad for path, weight in weights},
            "optimizers": {
                name: _optimizer(track, with_gradients, is_lean)
                for name, track in self._tracks.items()
            },
            "slots": {p: v for p, v in values.items() if getattr(v, "nbytes", 0) <= limit},
            "steady": steady,
        }

    def _sorted(self, found: Slots) -> tuple[Slots, list[Path]]:
        """The values to keep, and the paths of the tensors among them that have never changed.
        Such a number is left out, so that a replay keeps its own rank and the user's new `eps`."""
        values, steady = {}, []
        for path, live in found.items():
            value = live if is_generator_state(live) else value_now(live)
            if value is MISSING:
                continue
            if not is_generator_state(value) and self._variables.is_as_at_first(path, live):
                if not isinstance(value, Tensor):
                    continue
                if path[0] not in self._parts and value.nbytes > MAX_STEADY_BYTES:
                    continue
                steady.append(path)
            values[path] = value
        return values, steady

    def _microbatch(self, microbatch: Microbatch) -> dict[str, Any]:
        facts, calls = microbatch.facts, microbatch.calls
        held = [still_there(call.held) for call in calls]
        return {
            "calls": list(map(self._call, calls, held)),
            "is_whole": bool(calls) and all(map(_is_whole, calls, held)),
            "has_backward": facts is not None,
            "loss": facts and facts.loss,
            "scale": facts and facts.scale,
            "by_grad_scaler": bool(facts and facts.by_grad_scaler),
            "updates": microbatch.updates,
            "evidence": microbatch.evidence,
            "samples": self._samples([value for slots in held for value in slots.values()]),
        }

    def _call(self, call: Call, held: Slots) -> dict[str, Any]:
        given = {path: v for path, v in held.items() if path[0] in (ARGUMENTS, TARGETS)}
        values, steady = self._sorted({path: v for path, v in held.items() if path not in given})
        for path, value in given.items():
            if (call.model.first_arguments or {}).get(path, MISSING) != token_of(value):
                values[path] = value
            elif isinstance(value, Tensor):
                values[path] = value
                steady.append(path)
        buffers = buffers_in(call.buffers)
        mark = call.mark
        return {
            "model": call.model.key,
            "is_training": call.is_training,
            "grad_enabled": call.grad_enabled,
            "site": mark and mark.site and sources.site_at(mark.site),
            "random": mark and list(map(_as_tensor, mark.random)),
            "slots": values | buffers,
            "steady": steady + _unchanged(buffers, call.model),
        }

    def _samples(self, values: list[Any]) -> list[int] | None:
        """The dataset indices of the batch that these came from."""
        data = [value for value in values if isinstance(value, Tensor) and value.dim()]
        found: list[list[int] | None] = [None]
        readback = Readback(lambda _: None)
        readback.never_lags = True
        for rows in dict.fromkeys(map(len, data)):
            if found[-1] is None:
                self._state.batches.identify(data, rows, readback, found.append)
        return found[-1]


def _as_tensor(state: bytes) -> Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _is_whole(call: Call, held: Slots) -> bool:
    return all(path in held for path, _, _ in call.held if path[0] in (ARGUMENTS, TARGETS))


def _unchanged(buffers: Slots, model: Model) -> list[Path]:
    first = buffers_in(model.first_buffers) if buffers else {}
    pairs = ((path, now, first[path]) for path, now in buffers.items() if path in first)
    return [path for path, now, then in pairs if torch.equal(now.cpu(), then.cpu().to(now.dtype))]


def _optimizer(track: Track, with_gradients: bool, is_lean: bool) -> dict[str, Any]:
    """Its state is read directly, since `state_dict` would run the script's hooks."""
    tensors, state = track.tensors(), vars(track.optimizer()).get("state")
    entries = [dict.get(state, tensor) for tensor in tensors] if isinstance(state, dict) else None
    return {
        "shapes": shapes_of(tensors),
        "weights": [t if t.requires_grad or not is_lean else None for t in tensors],
        "gradients": gradients_of(tensors) if with_gradients and not is_lean else None,
        "state": None if is_lean else entries,
    }
