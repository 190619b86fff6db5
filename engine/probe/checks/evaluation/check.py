"""Follows the passes between training steps, and looks into a few calls of each side."""

import itertools
from collections import Counter, deque
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ....bounded import BoundedDict
from ....records.evaluations import TRAINING_SPLIT, EvaluationPass
from ...compat.features import Feature
from ...script.frames import user_place
from ...tensors.fingerprints import tensors_of
from ...tensors.readable import plain
from ...training.batches import LoadedBatch
from ...training.check import Check
from ...training.context import Context
from ...training.events import (
    Exit,
    LayerCall,
    LiveBackward,
    LoopCall,
    LossCall,
    ModuleCall,
    SwitchToEval,
)
from .evidence import evidence_of
from .looks import Look, PassLook, TrainingLook, note_repeats
from .losses import TrainingScale
from .models import Habit, Models
from .passes import BEFORE_TRAINING, Kind, Pass, Passes
from .sight import Sight

MAX_STEPS_BETWEEN_LOOKS = 250
CALLS_A_LOOK = 8  # of training
FIRST_OCCASIONS = 8  # a line's passes are all looked into this often, and then less and less
FIRST_BATCHES = 16  # likewise for the batches of a pass
MAX_RERUNS = 8  # passes of one line in one break
MAX_MODULES_A_PASS = 512
MAX_SITES = 256
MAX_WAITING = 64
PREDICTION_SHARE = 0.75  # of the input's size; a sampler's output is as large as its input


class EvaluationCheck(Check):
    name = "evaluation passes"
    needs = (Feature.MODULE_CALLS,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._models = Models(self.loop)
        self._passes = Passes(self.loop, self._models, self._pass_began, self._passes_ended)
        self._scale = TrainingScale(context)
        self._look: Look | None = None
        self._pass_of_call: Pass | None = None  # while its output is wanted
        # Of the training step that is being looked at:
        self._calls_left, self._turns = CALLS_A_LOOK, Counter[Habit]()
        self._looked_at: int | None = BEFORE_TRAINING  # None between looks
        self._next_look = self._awake_until = 0
        self._training_rows: int | None = None
        # The breaks that have had such a pass, the latest of them, and its further passes.
        self._occasions: BoundedDict[Kind, tuple[int, int, int]] = BoundedDict(MAX_SITES)
        self._waiting: deque[Pass] = deque(maxlen=MAX_WAITING)  # to turn out routine or not
        self._unnamed = (0, 0)  # a step, and its passes with no name

    def evaluation_began(self) -> None:
        self._stay_awake()

    def loop_call(self, call: LoopCall) -> None:
        if isinstance(call, SwitchToEval):
            self._stay_awake()

    def batch_loaded(self, batch: LoadedBatch) -> None:
        self._passes.loaded(batch.loader_pass)

    def forward_began(self, call: ModuleCall) -> None:
        current = self._passes.called(call)
        if current and current.is_followed:
            self._pass_of_call = current
            if current.sight:
                self._look_into_pass(current.sight, call.module, current.kind.lead)
        elif self._calls_left and (current or call.grad_enabled):
            self._look_into_training(call)

    def layer_began(self, call: LayerCall) -> None:
        if self._look:
            self._look.layer_began(call)

    def forward_ended(self, call: ModuleCall, output: Any) -> None:
        current = self._pass_of_call
        if current is None:
            return
        self._pass_of_call = None
        if current.calls == 1 and id(call.module) == current.kind.lead:
            self._note_shapes(current, _first_tensor(call.inputs), _first_tensor(output))
        modes = current.sight and current.sight.modes
        if modes and modes.caller == id(call.module):
            note_repeats(self.context, modes, _first_tensor(call.inputs))

    def loss_computed(self, call: LossCall) -> None:
        current = self._passes.current
        if current and (current.kind.has_grad or not getattr(call.loss, "requires_grad", True)):
            self._passes.scored(current)
            if current.is_followed:
                current.loss.add(self.context, call)
        elif self._looked_at is not None:
            self._scale.loss_computed(call)

    def backward_began(self, backward: LiveBackward) -> None:
        step = backward.facts.step
        if self._passes.current:
            self._passes.backward_began()
        if self._waiting:
            self._settle(before=step - 1)
        if self._looked_at is not None:
            self._scale.backward_began(backward.facts)
            if step > self._looked_at:
                self._looked_at, self._calls_left = None, 0
        if step >= self._next_look:
            self._looked_at, self._calls_left, self._turns = step, CALLS_A_LOOK, Counter()
            self._next_look = step + 1 + min(step // 4, MAX_STEPS_BETWEEN_LOOKS)
        elif self._looked_at is None and step > self._awake_until and not self._waiting:
            self.context.rest(self._next_look - step - 1)

    def model_deleted(self, model: Module) -> None:
        self._passes.forget(id(model))

    def script_ended(self, ending: Exit) -> None:
        self._passes.end_break()
        if self.loop.has_started:
            self._settle(before=self.loop.step + 1)

    def _stay_awake(self) -> None:
        """For more than a step, since a teacher would wake it again at once."""
        self._awake_until = self.loop.step + 2
        self.context.wake()

    def _look_into_training(self, call: ModuleCall) -> None:
        """A routine pass counts too: a frozen backbone gets its training inputs in one."""
        if not self._models.has_weights(call.module):
            return
        given = _first_tensor(call.inputs)
        if call.grad_enabled and given is not None and not self._turns:
            self._training_rows = len(given)
        self._calls_left -= 1
        is_tokens = given is not None and given.dtype in (torch.int32, torch.int64)
        if not is_tokens or self._models.has_norm(call.module):
            self._look = TrainingLook(self.context, self._models, call.module, self._turns)
            self.context.look_inside()

    def _pass_began(self, current: Pass, call: ModuleCall) -> None:
        if current.step == BEFORE_TRAINING:
            return
        occasion, last_break, reruns = self._occasions.get(current.kind, (0, -1, 0))
        is_rerun = last_break == current.break_number
        occasion, reruns = (occasion, reruns + 1) if is_rerun else (occasion + 1, 0)
        self._occasions[current.kind] = occasion, current.break_number, reruns
        if _is_due(occasion, FIRST_OCCASIONS) and reruns < MAX_RERUNS:
            is_optimized = bool(self.loop.tracks_of(call.module))
            current.sight = Sight(
                self._models.label(call.module), user_place(), occasion, is_optimized
            )

    def _look_into_pass(self, sight: Sight, module: Module, lead: int) -> None:
        key = id(module)
        if key not in sight.calls and len(sight.calls) >= MAX_MODULES_A_PASS:
            return
        calls = sight.calls[key] = sight.calls[key] + 1
        if calls == 1 or (key in sight.fruitful and _is_due(calls, FIRST_BATCHES)):
            self._look = PassLook(self.context, self._models, module, sight, key == lead)
            self.context.look_inside()

    def _note_shapes(self, current: Pass, given: Tensor | None, result: Tensor | None) -> None:
        """A rollout has far fewer rows than a training batch, and generation often has one."""
        if given is None or result is None or self._training_rows is None:
            return
        is_batch = given.dim() > 1 and 2 * len(given) >= max(self._training_rows, 3)
        current.predicts = is_batch and result.numel() <= PREDICTION_SHARE * given.numel()
        if current.sight:
            current.sight.has_training_size = len(given) == self._training_rows
            current.sight.keeps_shape = given.dim() > 2 and result.shape == given.shape

    def _passes_ended(self, passes: list[Pass]) -> None:
        """A process that has not trained must stay silent, or it would count as a rank."""
        if len(self._waiting) + len(passes) > MAX_WAITING and self.loop.has_started:
            self._settle(before=self.loop.step + 1)
        self._waiting += passes
        for each in passes:
            if each.step != BEFORE_TRAINING and each.is_surely_evaluation:
                self._record(each)

    def _settle(self, before: int) -> None:
        """The passes of earlier steps have not come again, or are known to be routine."""
        settled = []
        while self._waiting and self._waiting[0].step < before:
            settled.append(self._waiting.popleft())
        for _, group in itertools.groupby(settled, lambda each: each.break_number):
            passes = list(group)
            is_last = passes[0].step == self.loop.step
            for each in passes:
                if not each.is_recorded and each.is_evaluation(is_last):
                    self._record(each)
            self.context.later(self._emit_evidence, passes, is_last)

    def _emit_evidence(self, passes: list[Pass], is_last: bool) -> None:
        for record in evidence_of(passes, is_last):
            self.context.emit(record)
        for each in passes:
            if each.sight and each.sight.is_partly_closed and each.is_evaluation(is_last):
                text = (
                    "eval-mismatch: the inputs and batch norms inside a compiled model or replicas"
                )
                self.context.unchecked("compiled evaluation", text)
            each.sight = None

    def _record(self, ended: Pass) -> None:
        ended.is_recorded = True
        name = TRAINING_SPLIT if ended.is_of_training_data else ended.name
        if not name:
            step, count = self._unnamed
            count = count + 1 if step == ended.step else 1
            self._unnamed = ended.step, count
            name = str(count) if count > 1 else ""
        self.context.later(self._emit_pass, ended, name)

    def _emit_pass(self, ended: Pass, name: str) -> None:
        step, loss = max(ended.step, 0), self._scale.mean_of(ended.loss)
        self.context.emit(EvaluationPass(step=step, batches=ended.batches, loss=loss, name=name))


def _is_due(count: int, first: int) -> bool:
    """Each of the first ones, and then four for each doubling of the count."""
    return count <= first or count % (1 << count.bit_length() - 3) == 0


def _first_tensor(held: Any) -> Tensor | None:
    """Of those that have rows."""
    tensors = (plain(tensor) for _, tensor in tensors_of(held))
    return next((tensor for tensor in tensors if tensor is not None and tensor.dim()), None)
