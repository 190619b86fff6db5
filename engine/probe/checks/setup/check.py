"""Emits a model's setup at its first backward, and again when its weights have changed."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import Module

from ....bounded import BoundedDict
from ....records.base import Place
from ....records.setup import Setup
from ...compat import modules
from ...script import naming
from ...script.arguments import IGNORED_LABEL
from ...script.variables import is_a, variable_names
from ...tensors.readable import dtype_name
from ...training.check import Check
from ...training.context import Context
from ...training.events import LiveBackward, LossCall, ModuleCall
from ...training.parameters import Track
from .batch import Described, Ignored, data_in
from .folding import Kind, Weight, folded

MAX_BATCH_TENSORS = 16
MAX_KNOWN = 4_096  # modules and models
# A loop that makes a module at each step, or changes its weights at each, waits its turn.
PACE: dict[str, Any] = {"free_turns": 256, "share": 0.05}
CALL_COST = 4.0
MAX_REPEATS = 3  # of one call before a backward: a trial run may come first, or an agent's acting
COST_A_TENSOR = 0.25
PATIENCE = 3  # looks that news prompts in vain, as in a GAN, before only the planned ones are taken
LOOK_STEPS = (20, 500)  # the least and the most between planned looks, which notice a cast
TURN_STEPS = 32  # an optimizer that has stepped among this many is still taking its turns
LABELS = "labels"  # the convention of models that compute their own loss


class SetupCheck(Check):
    name = "setup"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._call_pace, self._look_pace = context.pace(**PACE), context.pace(**PACE)
        self._known: set[int] = set()  # the modules that were called before the last look
        self._fresh: set[int] = set()  # and those that have been called only since
        self._repeats: Counter[Hashable] = Counter()
        self._inputs: BoundedDict[int, list[Described]] = BoundedDict(MAX_KNOWN)  # by module
        self._targets: dict[Place | None, Described] = {}
        self._ignored: Ignored | None = None
        self._patience = PATIENCE
        self._next_look = 0
        self._told: BoundedDict[str, int] = BoundedDict(MAX_KNOWN)  # a hash of its weights
        self._first: BoundedDict[str, Setup] = BoundedDict(MAX_KNOWN)

    def forward_began(self, call: ModuleCall) -> None:
        module = call.module
        if id(module) in self._known or not call.grad_enabled:
            return
        if not (modules.children(module) or modules.parameters(module)):
            return  # a loss or an activation
        shapes = [x.shape for x in call.inputs if is_a(x, Tensor) and not x.is_nested]
        if self._may_describe((id(module), *shapes)):
            self._fresh.add(id(module))
            inner = [part for path, part in naming.submodules(module) if not path][-1]
            data = dict(data_in(call, inner))
            self._inputs[id(inner)] = [Described(self.context, *item) for item in data.items()]
            if LABELS in data:  # its loss may be fused or compiled, and so out of sight
                self._ignored = Ignored.among(self.context, data[LABELS], IGNORED_LABEL)

    def loss_computed(self, call: LossCall) -> None:
        is_trained = is_a(call.loss, Tensor) and call.loss.requires_grad
        if not is_trained or (self._told and not self._fresh):
            return
        target: Any = call.arguments.get("target")
        index = call.arguments.get("ignore_index")
        if is_a(target, Tensor) and target.grad_fn is None and self._may_describe(call.place):
            self._targets[call.place] = Described(self.context, "target", target)
            self._ignored = Ignored.among(self.context, target, index) or self._ignored

    def _may_describe(self, call: Hashable) -> bool:
        is_due = self._repeats[call] < MAX_REPEATS and self._call_pace.due(CALL_COST)
        if is_due and len(self._repeats) < MAX_KNOWN:
            self._repeats[call] += 1
        return is_due

    def model_deleted(self, model: Module) -> None:
        self._known.discard(id(model))
        self._fresh.discard(id(model))
        self._inputs.pop(id(model), None)

    def backward_began(self, backward: LiveBackward) -> None:
        step = backward.facts.step
        self._patience -= 1
        if step >= self._next_look:
            self._next_look = step + min(max(step, LOOK_STEPS[0]), LOOK_STEPS[1])
            self._patience = PATIENCE
        self._look(backward)
        self._known |= self._fresh
        self._repeats.clear()
        self._fresh, self._targets, self._ignored = set(), {}, None
        self.context.rest(self._next_look - step - 1)
        cost = CALL_COST + COST_A_TENSOR * len(backward.tensors)
        if self._patience > 0 and self._look_pace.due(cost):
            self.context.wake_on_news()

    def _look(self, backward: LiveBackward) -> None:
        facts, waiting = backward.facts, self._waiting_tracks(backward)
        called = self.loop.modules_by_id(sorted(self._fresh))
        known = [*(param.model for param in facts.params), *map(self.loop.model_of, called)]
        roots = {model.label: model.root() for model in dict.fromkeys(known) if model}
        for label, root in roots.items():
            if root is not None:
                self._tell(label, root, list(self._weights(root, waiting)))
        # No backward or optimizer leads to a model that is all frozen, so it has no name yet.
        for module in (module for module in called if not self.loop.model_of(module)):
            weights = list(self._weights(module, waiting))
            if not any(weight.kind.trainable for weight in weights):
                label = variable_names([module]).get(id(module)) or naming.class_name(module)
                self._tell(label, module, weights)
        bare = [
            Weight(param.name, tensor.numel(), Kind(True, dtype_name(tensor.dtype)))
            for param, tensor in zip(facts.params, backward.tensors, strict=False)
            if not (param.model or param.is_flat) and (param.tracks or not roots)
        ]
        if "" not in self._told:  # a backward shows only those that it reaches, so not a change
            self._tell("", None, sorted(bare))

    def _waiting_tracks(self, backward: LiveBackward) -> set[Track]:
        """A GAN may freeze each of its halves during the other's turn. That is no change. An
        optimizer that has yet to step has as long for its first turn as others for their next."""
        tracks = set(self.loop.tracks)
        latest = max((track.last_step_number for track in tracks), default=0)
        recent = {t for t in tracks if latest - t.last_step_number < TURN_STEPS}
        return recent.difference(backward.facts.tracks)

    def _weights(self, root: Module, waiting: set[Track]) -> Iterator[Weight]:
        paths = {id(module): (path, module) for path, module in naming.submodules(root)}
        order = {id(module): at for at, module in enumerate(Module.modules(root))}
        held = (entry for _, part in paths.values() for entry in naming.own_parameters(part))
        ranked = sorted(held, key=lambda e: ("[" in e[0], order.get(id(e[2]), len(order))))
        seen: set[int | str] = set()  # weights may be tied, and FSDP holds one name twice
        for attribute, tensor, holder in ranked:
            name = naming.join(paths[id(holder)][0], attribute)
            is_flat_copy = "[" in attribute and any(modules.fsdp_pairs(holder))
            if seen.isdisjoint((name, id(tensor))) and not is_flat_copy:
                param = self.loop.find(tensor) if waiting else None
                is_waiting = bool(param and param.tracks and waiting.issuperset(param.tracks))
                kind = Kind(tensor.requires_grad or is_waiting, dtype_name(tensor.dtype))
                # ZeRO-3 empties a weight, and notes its size.
                yield Weight(name, vars(tensor).get("ds_numel") or tensor.numel(), kind)
            seen.update((name, id(tensor)))

    def _tell(self, label: str, root: Module | None, weights: Sequence[Weight]) -> None:
        state = hash(tuple(weight.kind for weight in weights))
        if not weights or self._told.get(label) == state:
            return
        self._told[label], self._patience = state, PATIENCE
        parts = list(naming.submodules(root)) if root is not None else []
        setup = Setup(
            step=self.loop.step,
            model=label,
            trainable=sum(weight.elements for weight in weights if weight.kind.trainable),
            frozen=sum(weight.elements for weight in weights if not weight.kind.trainable),
            is_shard=any(modules.fsdp1_shards(part)[1] for _, part in parts),
            modules=folded(weights),
        )
        inputs = {path: found for path, part in parts if (found := self._inputs.get(id(part)))}
        has_loss = setup.trainable > 0
        targets = list(self._targets.values()) if has_loss else []
        self.context.later(self._emit, setup, inputs, targets, self._ignored if has_loss else None)

    def _emit(
        self,
        setup: Setup,
        inputs: dict[str, list[Described]],
        targets: list[Described],
        ignored: Ignored | None,
    ) -> None:
        if setup.model not in self._first:
            given = [(path, tensor) for path, found in inputs.items() for tensor in found]
            # Where a model's parts are called one by one, as under Lightning, each has an "input".
            batch = [
                replace(tensor.part, name=naming.join(path * (len(inputs) > 1), tensor.part.name))
                for path, tensor in given
            ]
            if all(tensor.part.name != LABELS for _, tensor in given):
                listed = {tensor.memory for _, tensor in given if tensor.memory}
                batch += [target.part for target in targets if target.memory not in listed]
            share = ignored.ignored / ignored.labels if ignored else None
            self._first[setup.model] = replace(
                setup, modules=[], batch=batch[:MAX_BATCH_TENSORS], ignored_label_share=share
            )
        first = self._first[setup.model]
        self.context.emit(
            replace(setup, batch=first.batch, ignored_label_share=first.ignored_label_share)
        )
