"""Follows the calls of each step, and lets go of them once the step is known to be healthy."""

import itertools
import weakref
from collections import deque
from typing import Any

from torch.nn import Module

from ...bounded import BoundedDict
from ...records.base import Place
from ..compat import nodes
from ..script.frames import PlaceFinder, has_stack_room, user_frames
from ..tensors.readable import is_plain
from ..tensors.weak import WeakTensor
from ..training.events import LiveBackward, ModuleCall
from ..training.state import LoopState
from .held import ARGUMENTS, TARGETS, Call, Holder, Mark, Microbatch, random_states
from .models import Model
from .slots import token_of
from .variables import Tokens, Variables, optimizer_roots, roots_of

MAX_MODELS = 128
MAX_CALLS = 32  # for one backward; later ones follow from these and from the generators
MAX_TARGETS = 8  # after one call
MAX_MICROBATCHES = 256  # the latest of a step
MAX_SITES = 32  # that get a survey as soon as they are seen
SURVEYED_MARKS = 4  # of one step
MAX_SURVEY_GAP_STEPS = 1024


class Tape:
    def __init__(self, state: LoopState) -> None:
        self.microbatches: deque[Microbatch] = deque(maxlen=MAX_MICROBATCHES)
        self.calls: list[Call] = []  # since the last backward
        self.wants_mark = True
        self.learn_at_step = 0  # before it, `learn` has nothing to do
        self.usual_microbatches = 0  # in the last step that was let go of
        self.holder, self.variables = Holder(), Variables()
        self._state = state
        self._models: BoundedDict[int, Model] = BoundedDict(MAX_MODELS)
        self._numbers = itertools.count()
        self._parts: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._copied: list[Model] = []  # those whose buffers have been, since the last mark
        self._sites: set[Place | None] = set()
        self._is_new_site = False  # that of the latest survey
        self._find_site = PlaceFinder().find
        self._site: object = self  # that of the latest mark, once there is one
        self._next_survey_step = self._surveys_left = self._marks = self._losses = 0

    def called(self, call: ModuleCall) -> None:
        """Calls count from the first with weights and grad. What earlier ones gave, such as a
        teacher's, is in that one's arguments or in the script's variables."""
        calls, grad_enabled = self.calls, call.grad_enabled
        if not (calls or grad_enabled):
            return
        module = call.module
        model = self._models.get(id(module))
        if model is None or model.module() is not module:
            if not has_stack_room():
                return
            model = self._models[id(module)] = Model(module, f"model {next(self._numbers)}")
        is_training, may_begin = vars(module).get("training"), grad_enabled and model.device
        is_marked = may_begin and (self.wants_mark or is_training is not model.is_training)
        model.is_training = is_training
        if len(calls) >= MAX_CALLS and is_marked:  # an evaluation without `no_grad` has filled it
            self.forget_calls()
        elif len(calls) >= MAX_CALLS or not (calls or is_marked):
            self._losses = MAX_TARGETS
            return
        held: Any = []
        keys: Any = itertools.count()
        if call.keywords:
            keys = [*range(len(call.inputs) - len(call.keywords)), *call.keywords]
        self.holder.hold(held, (ARGUMENTS,), zip(keys, call.inputs, strict=False))
        if model.first_arguments is None:
            model.first_arguments = {path: token_of(value) for path, value, _ in held}
        mark = self._mark(model, held) if is_marked else None
        buffers = self._copy_buffers(model) if model.copied else []
        calls.append(Call(model, is_training, grad_enabled, call.first_node, held, buffers, mark))
        self._losses = 0

    def _mark(self, model: Model, held: Any) -> Mark:
        self.wants_mark, self._copied = False, []
        self._marks += 1
        site = self._find_site()
        tokens = self._survey(site) if self._surveys_left or site is not self._site else None
        if self.variables.volatile:
            for path, value in self.variables.read(self._parts):
                self.holder.hold_carefully(held, path, value)
        return Mark(site, random_states(model.device), tokens)

    def _copy_buffers(self, model: Model) -> Any:
        if model in self._copied or (self.holder.room_bytes < 0 and self.microbatches):
            return []
        self._copied.append(model)
        copies = model.copy_buffers()
        self.holder.room_bytes -= sum([copy.values.nbytes for copy in copies])
        return copies

    def loss_computed(self, target: Any) -> None:
        if self.calls and self._losses < MAX_TARGETS:
            self.holder.hold(self.calls[-1].held, (TARGETS,), [(self._losses, target)])
            self._losses += 1

    def close_microbatch(self, backward: LiveBackward) -> Microbatch:
        calls, facts, earlier = self.calls, backward.facts, self.microbatches
        if self._marks > 1:
            calls = _from_the_mark_of(calls, backward)
        if earlier and earlier[0].step != facts.step:
            self.release()
        microbatch = Microbatch(facts.step, calls, facts, self._state.clock.optimizer_steps)
        earlier.append(microbatch)
        self.calls, self._marks, self.wants_mark = [], 0, True
        return microbatch

    def close_at_exit(self, step: int, evidence: list[Any]) -> None:
        marks = [at for at, call in enumerate(self.calls) if call.mark]
        calls, updates = self.calls[marks[-1] :], self._state.clock.optimizer_steps
        self.microbatches.append(Microbatch(step, calls, None, updates, evidence))

    def release(self) -> None:
        self.usual_microbatches = len(self.microbatches)
        self.microbatches.clear()
        self.holder.start_again()

    def forget_calls(self) -> None:
        self.calls.clear()
        self._marks, self.wants_mark = 0, True
        if not self.microbatches:
            self.holder.start_again()

    def model_deleted(self, module: Module) -> None:
        model = self._models.pop(id(module), None)
        if model and model.device:  # the script may want all of the device back
            self.release()
            self.forget_calls()

    def live_models(self) -> list[Model]:
        return [model for model in self._models.values() if model.module() is not None]

    def _survey(self, site: Place | None) -> Tokens | None:
        if not has_stack_room():
            return None
        self._site, is_new = site, site not in self._sites and len(self._sites) < MAX_SITES
        if is_new:
            self._sites.add(site)
        elif not self._surveys_left:
            return None
        self._is_new_site, self._surveys_left = is_new, max(self._surveys_left - 1, 0)
        for model in self.live_models():
            model.look_again()
            self._parts.update(model.parts())
        self.learn_at_step = 0
        return self._tokens()

    def _tokens(self) -> Tokens:
        self.variables.survey(optimizer_roots(self._state.tracks), self._is_new_site)
        return self.variables.survey(roots_of(user_frames(), self.live_models()), self._is_new_site)

    def learn(self, step: int) -> None:
        """Before an update: sees what has changed since the marks that were surveyed."""
        calls = [call for microbatch in self.microbatches for call in microbatch.calls]
        surveyed = [call.mark.tokens for call in calls if call.mark and call.mark.tokens]
        if surveyed and has_stack_room():
            now, copied = self._tokens(), {p for model in self.live_models() for p in model.copied}
            for tokens in surveyed:
                self.variables.learn(tokens, now, copied)
            self.holder.learn(calls)
        if step >= self._next_survey_step:
            self._surveys_left = min(len(self.microbatches), SURVEYED_MARKS)
            self._next_survey_step = step + min(16 + 15 * step, MAX_SURVEY_GAP_STEPS)
        self.learn_at_step = self._next_survey_step

    def loosen(self) -> None:
        """Where no optimizer tells when the step is over, only the script keeps its batch alive."""
        for held in (call.held for call in self.microbatches[-1].calls):
            for at, (path, value, version) in enumerate(held):
                if version is not None and is_plain(value):
                    held[at] = path, WeakTensor(value), None


def _from_the_mark_of(calls: list[Call], backward: LiveBackward) -> list[Call]:
    """Drops the batches before those of this graph, such as an evaluation's or a skipped one."""
    oldest = min(nodes.numbers(backward.graph.nodes), default=0)
    starts = [at for at, call in enumerate(calls) if call.mark and call.first_node <= oldest]
    return calls[starts[-1] :] if starts else calls
