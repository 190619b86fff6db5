"""Groups the module calls that do not train into passes, and tells which passes are evaluations.

A *break* is all that the script does between two training calls. A teacher, a target network or a
policy gives a pass in every break, which makes it *routine*.
"""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ....bounded import BoundedDict
from ....records.evaluations import TRAINING_SPLIT
from ...script.call_sites import Splits, call_site, result_is_discarded, splits_in_scope
from ...training import batches
from ...training.context import LoopView
from ...training.events import ModuleCall
from .losses import MeanLoss
from .models import Models
from .sight import Sight

MAX_KINDS = 256
MAX_OPEN = 16  # passes whose batches alternate
MAX_CALLS_A_BATCH = 4  # more are the iterations of a sampler
BEFORE_TRAINING = -1


class Kind(NamedTuple):
    """The call with which each batch of a pass begins."""

    site: Hashable
    lead: int  # the id of the module
    in_train_mode: bool
    has_grad: bool


@dataclass(slots=True, eq=False)
class Pass:
    kind: Kind
    step: int  # the latest that had begun, or `BEFORE_TRAINING`
    break_number: int
    source: batches.Pass | None
    splits: Splits
    is_routine: bool
    is_followed: bool  # or else its calls are only counted
    # The model that trains is in eval mode, and not for an attack or to label a training batch.
    is_switched: bool = False
    is_discarded: bool = False  # the script drops the output, as when it refreshes batch norm
    calls: int = 0  # of the lead
    loads: int = 0
    is_alone: bool = True  # no module but the lead has been called
    is_scored: bool = False  # by a loss function of torch's
    predicts: bool = False  # the lead turns a batch like training's into a smaller output
    name: str = ""
    is_recorded: bool = False
    loss: MeanLoss = field(default_factory=MeanLoss)
    sight: Sight | None = None  # if it is looked into

    @property
    def batches(self) -> int:
        return min(self.loads, self.calls) if self.source else self.calls

    @property
    def has_loader(self) -> bool:
        """One batch may also be for training, or hold the prompts for a sampler."""
        if self.source is None:
            return False
        return self.batches > 1 or not (self.is_of_training_data or self.iterates)

    @property
    def iterates(self) -> bool:
        return self.calls > MAX_CALLS_A_BATCH * self.batches

    @property
    def is_of_training_data(self) -> bool:
        return self.name == TRAINING_SPLIT or bool(self.source and self.source.loader.trains)

    @property
    def is_surely_evaluation(self) -> bool:
        """The next step need not be awaited, to see whether the pass is routine."""
        if self.is_discarded:
            return False
        if self.is_switched and self.is_scored:
            return True
        if self.is_routine:
            is_whole = self.source is not None and self.source.is_complete
            return is_whole and self.batches > 1 and not self.kind.in_train_mode
        return self.batches > 1 and (self.is_scored or self.has_loader)

    def is_evaluation(self, is_last: bool = False) -> bool:
        """With no loss function and no loader, rollouts and samplers look much the same."""
        if self.is_surely_evaluation:
            return True
        if self.is_routine or self.is_discarded or (self.source and not self.has_loader):
            return False
        is_test = self.predicts and (is_last or not self.kind.in_train_mode)
        return self.is_scored or self.has_loader or is_test


class Passes:
    def __init__(
        self,
        loop: LoopView,
        models: Models,
        began: Callable[[Pass, ModuleCall], None],
        ended: Callable[[list[Pass]], None],
    ) -> None:
        """The callbacks are only for passes that are followed."""
        self.current: Pass | None = None
        self._trained: set[int] = set()  # the ids of the modules that were called to train
        self._loop, self._models, self._began, self._ended = loop, models, began, ended
        self._trained_in_eval_mode: set[int] = set()
        self._open: dict[Hashable, Pass] = {}
        self._latest: BoundedDict[Kind, Pass] = BoundedDict(MAX_KINDS)
        self._break_number = 0
        self._source: batches.Pass | None = None
        self._loads = 0  # from that source, since the last call
        self._batch_is_scored = False

    def loaded(self, source: batches.Pass) -> None:
        self._loads = self._loads + 1 if source is self._source else 1
        self._source = source

    def called(self, call: ModuleCall) -> Pass | None:
        """The pass that the call belongs to. None for a training call."""
        module, current = call.module, self.current
        key = id(module)
        if call.grad_enabled and (module.training or key in self._trained_in_eval_mode):
            if (current or self._loads) and not self._models.has_weights(module):
                return current
            if current:
                self.end_break()
            if module.training:
                self._trained.add(key)
                self._trained_in_eval_mode.discard(key)
            self._loads = 0
            return None
        if not self._models.has_weights(module):  # a loss, a metric or a transform
            return current
        if current is None or self._may_begin_another(current, call):
            current = self.current = self._find(call)
            self._loads, self._batch_is_scored = 0, False
        if key == current.kind.lead:
            current.calls += 1
        else:
            current.is_alone = False
        return current

    def scored(self, current: Pass) -> None:
        current.is_scored = self._batch_is_scored = True

    def _may_begin_another(self, current: Pass, call: ModuleCall) -> bool:
        is_lead = id(call.module) == current.kind.lead
        if self._loads or call.grad_enabled != current.kind.has_grad:
            return True
        if is_lead and call.module.training != current.kind.in_train_mode:
            return True
        if current.source:  # accelerate runs it out before the last batch is used
            is_spent = current.source.is_complete and current.calls >= current.loads
            return is_spent and (is_lead or self._batch_is_scored)
        is_next_model = not is_lead and current.is_alone and current.calls > 1
        return self._batch_is_scored or is_next_model

    def _find(self, call: ModuleCall) -> Pass:
        """The pass of the batch that begins with this call."""
        current, module, site = self.current, call.module, call_site()
        step = self._loop.step if self._loop.has_started else BEFORE_TRAINING
        source = self._source if self._loads else None
        follows_training_batch = source is not None and source.backwards > 0
        if follows_training_batch:
            source = None
        if current and current.step != step:  # steps that need no backward
            self.end_break()
        elif current and site == current.kind.site and self._goes_on(current, source, call):
            return current
        elif current and current.source is not source:
            self._close()
        kind = Kind(site, id(module), module.training, call.grad_enabled)
        earlier = self._latest.get(kind)
        is_routine = earlier is not None and self._repeats(earlier, step)
        is_switched = kind.lead in self._trained and not module.training
        is_switched = is_switched and not (follows_training_batch or _input_needs_grad(call))
        may_validate = source is not None or (is_switched and earlier and earlier.is_scored)
        is_followed = not is_routine or bool(may_validate)
        splits = splits_in_scope() if is_followed and not source else frozenset()
        found = self._open.get((kind, splits))
        if found is None:
            if len(self._open) >= MAX_OPEN:
                self._close()
            found = Pass(kind, step, self._break_number, source, splits, is_routine, is_followed)
            self._latest[kind] = self._open[kind, splits] = found
            if is_followed:
                found.is_switched, found.is_discarded = is_switched, result_is_discarded()
                self._began(found, call)
        found.loads += self._loads
        return found

    def _goes_on(self, current: Pass, source: batches.Pass | None, call: ModuleCall) -> bool:
        """The same line takes the next batch of the same loader. A check that was resting has
        missed the first one, and learns of the loader only now."""
        if source and not current.source and source.given > self._loads and current.is_followed:
            current.source, current.loads = source, source.given - self._loads
        if not current.source or (self._loads and source is not current.source):
            return False
        if (id(call.module), call.module.training, call.grad_enabled) != current.kind[1:]:
            return False
        current.loads += self._loads
        return True

    def _repeats(self, earlier: Pass, step: int) -> bool:
        """Marks the earlier pass too, which could not know."""
        if earlier.break_number == self._break_number:
            return earlier.is_routine
        earlier.is_routine |= earlier.step >= step - 1
        return earlier.step >= step - 1

    def backward_began(self) -> None:
        """Calls with grad that lead straight to a backward were training, in whatever mode."""
        for key, each in list(self._open.items()):
            if each.kind.has_grad:
                self._trained_in_eval_mode.add(each.kind.lead)
                del self._open[key]
        self.end_break()

    def end_break(self) -> None:
        self._close()
        self.current = None
        self._break_number += 1

    def _close(self) -> None:
        closed, self._open = [each for each in self._open.values() if each.is_followed], {}
        if closed:
            _name_splits(closed)
            self._ended(closed)

    def forget(self, key: int) -> None:
        self._trained.discard(key)
        self._trained_in_eval_mode.discard(key)


def _input_needs_grad(call: ModuleCall) -> bool:
    tensors = (given for given in call.inputs if issubclass(type(given), Tensor))
    return call.grad_enabled and any(given.requires_grad for given in tensors)


def _name_splits(closed: list[Pass]) -> None:
    """A variable names the split only if its value differs between the passes."""
    for one, other in itertools.permutations(closed, 2):
        values = dict(other.splits)
        differing = (value for name, value in one.splits if values.get(name, value) != value)
        one.name = one.name or min(differing, default="").removesuffix("ing")
