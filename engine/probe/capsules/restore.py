"""Gives a script that has just started the values that a capsule holds."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..script.frames import user_frames
from ..script.variables import MISSING
from ..training.parameters import Track
from .body import Stored, can_store
from .models import optimizers_of, parts_of, shapes_of, weights_of
from .slots import SCALARS, Path, Slots, is_generator_state, put, set_generator_state
from .variables import frame_roots, optimizer_roots


class Restorer:
    """After an edit, what the original run never changed is left as the script makes it, since the
    fix may be there: in a mask, or in the first weights."""

    def __init__(self, tree: dict[str, Any], tracks: Iterable[Track], is_edited: bool) -> None:
        self.device = torch.device("cpu")  # of the model that the step begins with
        self._tree, self._tracks, self._is_edited = tree, tracks, is_edited
        self._keeps_weights = is_edited and tree["is_first"]
        self._parts: dict[str, nn.Module] = {}
        self._waiting: Slots = {}  # for their roots, such as a model that is called later
        self._loaded: set[str] = set()  # optimizers
        self._given: dict[int, tuple[Tensor, Stored]] = {}  # by the id of the script's tensor
        self.expect(tree)

    def add_model(self, key: str, module: nn.Module) -> None:
        parts = parts_of(module, key)
        self._parts |= parts
        self._load_weights(parts)

    def begin_microbatch(self, follows_update: bool) -> None:
        """A GAN's capsule has the weights from after its first update, so that is done over."""
        self._given.clear()
        if follows_update:
            self._loaded.clear()
            self.load_optimizers()
            self._load_weights(self._parts)

    def _load_weights(self, parts: dict[str, nn.Module]) -> None:
        for path, weight in weights_of(parts):
            self._load(weight, self._tree.get("weights", {}).get(path))
            is_trained = self._tree.get("requires_grad", {}).get(path, weight.requires_grad)
            if is_trained != weight.requires_grad and not self._keeps_weights:
                weight.requires_grad_(is_trained)
        torch.clear_autocast_cache()

    def _load(self, weight: Tensor, kept: Stored | None) -> None:
        fits = kept and can_store(weight) and weight.shape == kept.tensor.shape
        if kept and fits and not self._keeps_weights:
            weight.data.copy_(kept.tensor)  # a graph may hold it, and must see no new version

    def load_optimizers(self) -> None:
        """Those that exist by now. One of another class still gets the weights."""
        live = optimizers_of(self._tracks)
        for name, kept in self._tree.get("optimizers", {}).items():
            if name in self._loaded:
                continue
            free = [live[name]] if name in live else [live[k] for k in live.keys() - self._loaded]
            track = next((t for t in free if shapes_of(t.tensors()) == kept["shapes"]), None)
            if track is not None:
                self._loaded.add(name)
                self._load_optimizer(track, kept, with_state=name in live)

    def _load_optimizer(self, track: Track, kept: dict[str, Any], with_state: bool) -> None:
        for at, weight in enumerate(track.tensors()):
            self._load(weight, kept["weights"][at])
            if kept["gradients"] and kept["gradients"][at]:
                weight.grad = torch.empty_like(weight).copy_(kept["gradients"][at].tensor)
            if with_state and kept["state"] and kept["state"][at]:
                state = vars(track.optimizer())["state"]
                state[weight] = _revived(kept["state"][at], weight.device)

    def expect(self, kept: dict[str, Any]) -> None:
        """Takes the slots of the step or of a call. They are filled once their roots are there."""
        left = set(kept.get("steady", ())) if self._is_edited else ()
        self._waiting |= {path: v for path, v in kept.get("slots", {}).items() if path not in left}

    def fill(self) -> None:
        roots = {**frame_roots(user_frames()), **optimizer_roots(self._tracks), **self._parts}
        for path in [path for path in self._waiting if path[0] in roots]:
            kept = self._waiting.pop(path)
            put(roots[path[0]], path[1:], functools.partial(self._replaced, kept))

    def pass_on(self, start: Path, given: dict[Any, Any]) -> None:
        """Fills the arguments of a call. An edited script may have corrected, on purpose, what it
        has been given already."""
        for path in [path for path in self._waiting if path[: len(start)] == start]:
            kept = self._waiting.pop(path)
            if path[1] in given and not (self._is_edited and self._has_given(kept)):
                put(given, path[1:], functools.partial(self._replaced, kept))

    def forget(self, root: str) -> None:
        self._waiting = {path: kept for path, kept in self._waiting.items() if path[0] != root}

    def _has_given(self, kept: Any) -> bool:
        if type(kept) is not Stored:
            return False
        wanted = kept.tensor.flatten().double()
        return any(
            given.tensor.numel() == len(wanted)
            and torch.allclose(given.tensor.flatten().double(), wanted, 0, 0, equal_nan=True)
            for _, given in self._given.values()
        )

    def _replaced(self, kept: Any, live: Any) -> Any:
        if is_generator_state(kept):
            with contextlib.suppress(RuntimeError, TypeError, ValueError):  # it is of another kind
                set_generator_state(live, _revived(kept, torch.device("cpu")))
            return live
        is_tensor = isinstance(live, Tensor)
        if is_tensor and not live.is_leaf:
            return live
        if type(kept) is not Stored:
            is_slot = is_tensor or live is MISSING or type(live) in SCALARS
            return kept if is_slot or type(live).__module__ == "numpy" else live
        return self._tensor(live, kept) if is_tensor else _revived(kept, self.device)

    def _tensor(self, live: Tensor, kept: Stored) -> Tensor:
        """The script's own tensor takes the values, so that all its names for it see them."""
        _, earlier = self._given.get(id(live), (None, None))
        if earlier is kept:
            return live
        are_floats = live.is_floating_point() and kept.tensor.is_floating_point()
        new = kept.tensor.to(live.device, live.dtype if are_floats else None, copy=True)
        if earlier is None and can_store(live) and not live.is_inference():
            if live.requires_grad and live.shape == new.shape:
                live.data.copy_(new)
            else:
                live.data = new
            new = live
        self._given[id(new)] = new, kept
        return new

    def set_random(self, states: list[Stored], was_on: str) -> None:
        torch.set_rng_state(states[0].tensor.clone())
        if states[1:] and self.device.type == was_on:
            backend = torch.get_device_module(self.device)
            backend.set_rng_state(states[1].tensor.clone(), self.device)


def _revived(kept: Any, device: torch.device) -> Any:
    if type(kept) is Stored:
        return kept.tensor.to("cpu" if kept.was_on_host else device, copy=True)
    if type(kept) is dict:
        return {key: _revived(item, device) for key, item in kept.items()}
    if type(kept) in (list, tuple):
        return type(kept)(_revived(item, device) for item in kept)
    return kept
