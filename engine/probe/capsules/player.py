"""Waits for the call at which a capsule's step began, and feeds the script that step's calls."""

import weakref
from typing import Any

from torch import nn

from ...records.base import Place
from ...records.capsule_file import CapsuleError, read_capsule
from ..script import naming
from ..script.frames import user_place
from ..training.state import LoopState
from . import sources
from .body import Stored, read_body
from .held import ARGUMENTS, TARGETS
from .models import parts_of, shapes_of, weights_of
from .restore import Restorer
from .tape import MAX_CALLS


class Player:
    def __init__(self, state: LoopState, path: str) -> None:
        """Raises `CapsuleError`."""
        self.header, body = read_capsule(path)
        if self.header.kind != "full":
            raise CapsuleError(f"The capsule {path} holds only a batch, so it cannot be replayed.")
        try:
            self.tree = read_body(body)
            kept = self.tree["microbatches"]
            self.microbatches = kept[[bool(each["calls"]) for each in kept].index(True) :]
            self.first_call = self.microbatches[0]["calls"][0]
            self.model_kind = self.tree["models"][self.first_call["model"]][0]
            self.is_edited = sources.is_edited(self.tree["sources"])
            self.restorer = Restorer(self.tree, state.tracks, self.is_edited)
        except Exception as error:  # a body may be malformed in any number of ways
            raise CapsuleError(f"The capsule {path} is damaged: {error!r}.") from None
        self.has_begun = False
        self.done = 0  # of the microbatches
        self._state = state
        self._began_at: tuple[int, Place | None] | None = None  # this microbatch, by its module
        self._models: dict[str, weakref.ref[nn.Module]] = {}
        self._calls = self._losses = 0  # of this microbatch that are used up, and since that call

    @property
    def is_through(self) -> bool:
        return self.done >= len(self.microbatches)

    def is_start(self, module: nn.Module, grad_enabled: bool) -> bool:
        """A dry run or a first evaluation may call the same model, from another line or mode."""
        first, place = self.first_call, user_place()
        is_in_mode = first["is_training"] == vars(module).get("training")
        if not (is_in_mode and self._matches(first, module, grad_enabled)):
            return False
        return not (first["site"] and place) or sources.is_at(first["site"], place, self.is_edited)

    def is_another_batch(self, module: nn.Module) -> bool:
        """The script has skipped the backward, and is back where the microbatch began."""
        count = len(self.microbatches[self.done]["calls"])
        return self._calls == count < MAX_CALLS and self._began_at == (id(module), user_place())

    def _matches(self, call: dict[str, Any], module: nn.Module, grad_enabled: bool) -> bool:
        if call["grad_enabled"] != grad_enabled:
            return False
        known = self._models.get(call["model"])
        if known and known() is not None:
            return known() is module
        kind, shapes = self.tree["models"][call["model"]]
        if naming.class_name(module) != kind:
            return False
        own = shapes_of(weight for _, weight in weights_of(parts_of(module, "")))
        return shapes in (None, own) or (self.is_edited and None not in own)

    def begin(self, module: nn.Module) -> None:
        self.has_begun = True
        weights = weights_of(parts_of(module, ""))
        self.restorer.device = next((weight.device for _, weight in weights), self.restorer.device)
        self._state.readback.drain()
        self._state.jump_to(self.header.step)

    def feed(
        self, module: nn.Module, grad_enabled: bool, args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        """`args` begin with the module. A call that the original did not make is left alone."""
        kept, restorer = self.microbatches[self.done], self.restorer
        later = list(enumerate(kept["calls"]))[self._calls :]
        matching = ((at, call) for at, call in later if self._matches(call, module, grad_enabled))
        at, call = next(matching, (0, None))
        if call is None:
            return
        if not self._calls:
            earlier = self.microbatches[max(self.done - 1, 0)]
            restorer.begin_microbatch(follows_update=earlier["updates"] != kept["updates"])
            restorer.load_optimizers()
            self._show_samples(kept)
            self._began_at = id(module), user_place()
        self._calls, self._losses = at + 1, 0
        if self._models.get(call["model"], lambda: None)() is None:
            self._models[call["model"]] = weakref.ref(module)
            restorer.add_model(call["model"], module)
        restorer.forget(TARGETS)
        restorer.expect(call)
        given: dict[Any, Any] = {**kwargs}
        given.update(enumerate(args[1:]))
        restorer.fill()
        restorer.pass_on((ARGUMENTS,), given)
        args[1:] = [given[position] for position in range(len(args) - 1)]
        kwargs.update({name: given[name] for name in kwargs})
        if call["random"]:
            restorer.set_random(call["random"], self.header.device)

    def _show_samples(self, kept: dict[str, Any]) -> None:
        """So that a finding names the original's samples, and not those that were just loaded."""
        slots = [item for call in kept["calls"] for item in call["slots"].items()]
        data = [v.tensor for p, v in slots if p[0] in (ARGUMENTS, TARGETS) and type(v) is Stored]
        self._state.batches.stand_in(kept["samples"], data)

    def target(self, live: Any, is_in_a_model: bool) -> Any:
        """For each call of a loss function. Within a model, it follows from the arguments."""
        number, self._losses = self._losses, self._losses + 1
        if is_in_a_model:
            return live
        given = {number: live}
        self.restorer.pass_on((TARGETS, number), given)
        return given[number]

    def backward_done(self) -> None:
        self.done, self._calls = self.done + 1, 0
        self.restorer.forget(TARGETS)
