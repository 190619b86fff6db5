"""Looks inside one outermost call, of training or of a pass."""

import functools
import math
import weakref
from collections import Counter, deque
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ....records.evaluations import InputScale
from ...compat import modules
from ...script.frames import user_place
from ...script.modal_layers import layer_label, modal_kind
from ...tensors.fingerprints import tensors_of
from ...tensors.readable import plain
from ...training.context import Context
from ...training.events import LayerCall
from .measures import Moments, sample_rows, scale_of, take_moments
from .models import RECENT_LOOKS, Habit, Models, is_measured
from .sight import SeenInputs, SeenModes, SeenNorm, Sight

NORMS_A_CALL = 3  # the first ones; what does not fit them spoils all that follows
MAX_NORMS = 12
MAX_MODAL_LAYERS = 50
MAX_FINGERPRINTS = 4096
FINGERPRINT_ROWS = 1024


class Look:
    """Measures the input of the first layer with weights, and those of the first batch norms."""

    def __init__(self, context: Context, models: Models, model: nn.Module) -> None:
        self._context, self._models, self._model = context, models, weakref.ref(model)
        self._wants_inputs, self._norms_left = True, NORMS_A_CALL

    def layer_began(self, call: LayerCall) -> None:
        layer, model = call.module, self._model()
        if model is None or not (self._wants_inputs or self._norms_left) or not is_measured(layer):
            return
        wants_inputs, self._wants_inputs = self._wants_inputs, False
        given = plain(call.args[0]) if call.args else None
        if given is None or not given.is_floating_point():
            return
        if wants_inputs:
            self._measure_inputs(model, layer, given)
        if self._norms_left and modules.is_a(layer, "batch norm"):
            self._norms_left -= 1
            self._measure_norm(model, layer, given)

    def _measure_inputs(self, model: nn.Module, layer: nn.Module, given: Tensor) -> None:
        raise NotImplementedError

    def _measure_norm(self, model: nn.Module, layer: nn.Module, given: Tensor) -> None:
        raise NotImplementedError

    def _read_scale(self, given: Tensor, keep: Callable[[InputScale], None]) -> None:
        def arrived(arrays: list[Tensor]) -> None:
            if scale := scale_of(arrays[0]):
                keep(scale)

        if (rows := sample_rows(given)) is not None:
            self._context.read_tensors([rows], arrived)

    def _read_moments(
        self, norm: nn.Module, given: Tensor, keep: Callable[[Moments], None]
    ) -> None:
        def arrived(size: int, arrays: list[Tensor]) -> None:
            if arrays[0].isfinite().all():
                keep(Moments(size, *arrays[0]))

        if (stacked := take_moments(norm, given)) is not None:
            size = given.numel() // given.shape[1]
            self._context.read_tensors([stacked], functools.partial(arrived, size))


class TrainingLook(Look):
    def __init__(
        self, context: Context, models: Models, model: nn.Module, turns: Counter[Habit]
    ) -> None:
        """`turns` counts each layer's calls in this step."""
        super().__init__(context, models, model)
        self._turns = turns

    def _measure_inputs(self, model: nn.Module, layer: nn.Module, given: Tensor) -> None:
        if not given.requires_grad:  # or else it is no data, but features that change with training
            habit = self._models.trained(model, layer)
            self._turns[habit] += 1
            recent = habit.scales.setdefault(self._turns[habit], deque(maxlen=RECENT_LOOKS))
            self._read_scale(given, recent.append)

    def _measure_norm(self, model: nn.Module, layer: nn.Module, given: Tensor) -> None:
        if layer.training:
            habit = self._models.trained(model, layer)
            # A synchronized layer's batch is that of all ranks, of which this is only a part.
            momentum = None if isinstance(layer, nn.SyncBatchNorm) else layer.momentum
            habit.momentum = momentum if isinstance(momentum, int | float) else 0.0
            habit.rows = len(given)
            self._read_moments(layer, given, lambda moments: habit.shifts.append(moments.shift))


class PassLook(Look):
    """It also notes the layers that run in train mode."""

    def __init__(
        self, context: Context, models: Models, model: nn.Module, sight: Sight, is_lead: bool
    ) -> None:
        super().__init__(context, models, model)
        self._sight, self._wants_inputs = sight, is_lead
        self._is_first = sight.calls[id(model)] == 1
        self._place = user_place() if self._is_first else None

    def layer_began(self, call: LayerCall) -> None:
        super().layer_began(call)
        layer, model = call.module, self._model()
        if model is None or not self._is_first:
            return
        is_closed = modules.is_closed(layer)  # then all that it holds is taken to run
        for part in nn.Module.modules(layer) if is_closed else [layer]:
            if part.training and (kind := modal_kind(part)):
                self._note_mode(model, part, kind)
            if is_closed and self._would_measure(part, call):
                self._sight.is_partly_closed = True

    def _would_measure(self, part: nn.Module, call: LayerCall) -> bool:
        """Token ids have no scale, so nothing is missed in a compiled language model."""
        if modules.is_a(part, "batch norm"):
            return self._norms_left > 0
        given = (tensor for _, tensor in tensors_of([call.args, call.kwargs]))
        return self._wants_inputs and is_measured(part) and any(map(torch.is_floating_point, given))

    def _note_mode(self, model: nn.Module, layer: nn.Module, kind: str) -> None:
        sight = self._sight
        if sight.modes and len(sight.modes.layers) >= MAX_MODAL_LAYERS:
            return
        is_unregistered = not model.training
        if is_unregistered and any(part is layer for part in nn.Module.modules(model)):
            return  # the script has switched it back on by itself
        if sight.modes is None:
            sight.modes = SeenModes(
                model=sight.model if model is layer else self._models.label(model),
                place=user_place() if is_unregistered else self._place,
                caller=id(model),
                is_outermost=model is layer,
                is_unregistered=is_unregistered,
            )
        sight.modes.layers[self._label(model, layer)] = kind

    def _measure_inputs(self, model: nn.Module, layer: nn.Module, given: Tensor) -> None:
        sight = self._sight
        habit = self._models.habit_of(model, layer, sight.is_optimized)
        if habit and habit.scales:
            sight.inputs = sight.inputs or SeenInputs(self._label(model, layer), habit)
            if sight.inputs.habit is habit:
                sight.fruitful.add(id(model))
                self._read_scale(given, sight.inputs.batches.append)

    def _measure_norm(self, model: nn.Module, layer: nn.Module, given: Tensor) -> None:
        sight = self._sight
        if layer.training:
            return
        if self._is_first and id(layer) not in sight.norms and len(sight.norms) < MAX_NORMS:
            habit = self._models.habit_of(model, layer, bool(self._context.loop.tracks_of(model)))
            if habit and habit.rows:
                labels = self._models.label(model), self._label(model, layer)
                sight.norms[id(layer)] = SeenNorm(*labels, habit)
        if seen := sight.norms.get(id(layer)):
            sight.fruitful.add(id(model))
            self._read_moments(layer, given, seen.batches.append)

    def _label(self, model: nn.Module, layer: nn.Module) -> str:
        return layer_label(self._models.path(model, layer), layer)


def note_repeats(context: Context, modes: SeenModes, given: Tensor | None) -> None:
    """Monte Carlo dropout gives the same rows again: in a later call, or several times in one."""

    def arrived(arrays: list[Tensor]) -> None:
        sums = tuple(arrays[0].tolist())
        counts = Counter(sums).values()
        # The sums of a few different rows of integers may all be equal by chance.
        is_tiled = math.gcd(*counts) > 1 and (len(counts) > 1 or is_real)
        fingerprint = hash(sums)
        modes.has_repeats |= is_tiled or fingerprint in modes.inputs
        modes.inputs.add(fingerprint)

    if given is not None and not modes.has_repeats and len(modes.inputs) < MAX_FINGERPRINTS:
        rows = torch.atleast_2d(given)[:FINGERPRINT_ROWS]
        is_real = rows.is_floating_point()
        context.read_tensors([rows.sum(list(range(1, rows.dim())), dtype=torch.float32)], arrived)
