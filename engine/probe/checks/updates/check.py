"""Holds each optimizer step against its oracle, within a budget."""

import functools
import random
import sys
import threading
from typing import Any

from torch import Tensor

from ....oracles.examiner import Examiner
from ....oracles.matching import Departs, Unmatched, match_optimizer
from ....records.updates import GroupCheck, UpdateChecked
from ...script.frames import is_user_class, is_user_file
from ...training.check import Check
from ...training.context import Context
from ...training.events import LiveStep, StepFacts
from ...training.parameters import Param
from ...training.scheduler import Pace
from .audit import Audit, Moment
from .budget import FIRST_UPDATES_ALLOWANCE, RUN_ALLOWANCE, Allowances, Budget
from .step_sample import StepSample


class _Watch:
    """What is known about one optimizer. It refers to none of the script's objects."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.audit: Audit | None = None
        self.sample: StepSample | None = None  # of the step that is running
        self.refused = False
        self.thread = threading.get_ident()
        self.sizes: list[int] = []  # of the groups
        self.params: list[Param] = []
        self.ids: list[int] = []
        self.group_of: list[int] = []
        self.elements = 0
        self.updates = self.checked_updates = 0


class _Watches(dict[tuple[int, str], _Watch]):
    """Those of one track. An optimizer that another one wraps shares that one's track."""


def _key(step: LiveStep) -> tuple[int, str]:
    return id(step.optimizer), type(step.optimizer).__name__


class UpdateCheck(Check):
    name = "update-mismatch and update-lost"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._small_models = context.pace(share=0.0, allowance=RUN_ALLOWANCE)
        self._first_updates: dict[str | None, Pace] = {}  # of the running test alone
        self._chance = random.Random(0)
        self._open_samples = 0  # of steps that have begun and not ended

    def step_began(self, step: LiveStep) -> None:
        facts = step.facts
        watches, key = facts.track.state(_Watches), _key(step)
        watch = watches.get(key) or watches.setdefault(key, _Watch(self._new_budget(step)))
        if watch.sample:  # its last step raised
            watch.sample = None
            self._open_samples -= 1
        if watch.refused or not facts.active:
            return
        try:
            if watch.thread != threading.get_ident() or len(facts.params[0].tracks) > 1:
                _refuse_races(step, watch)
            # A track gets a new list whenever its groups change.
            regrouped = facts.params is not watch.params and _regroup(step, watch)
            watch.updates += len(facts.active)
            if chosen := watch.budget.choose(facts.active, watch.elements, regrouped):
                self._read_before(step, watch, [facts.active[at] for at in chosen])
        except Unmatched as reason:
            self._refuse(watch, _moment(step), str(reason))

    def _new_budget(self, step: LiveStep) -> Budget:
        pace, test = self.context.pace, self.loop.test
        if test not in self._first_updates:
            first_updates = pace(allowance=FIRST_UPDATES_ALLOWANCE)
            self._first_updates = {test: first_updates}
        allowances = Allowances(self._first_updates[test], self._small_models)
        own = pace(step.facts.track, allowance=0.0 if step.is_one_of_many else allowances.grant())
        return Budget(own, allowances, self._chance)

    def _read_before(self, step: LiveStep, watch: _Watch, chosen: list[int]) -> None:
        assert watch.audit is not None
        sample = StepSample(step.optimizer, watch.audit.examiner.match, len(chosen))
        for index in chosen:
            group = watch.group_of[index]
            sample.before(step.optimizer, index, group, step.tensors[index], self._chance)
        sample.close_before()
        watch.checked_updates += len(chosen)
        watch.sample = sample
        self._open_samples += 1

    def step_ended(self, step: LiveStep) -> None:
        if not self._open_samples:  # as on most steps
            return
        watch = step.facts.track.state(_Watches)[_key(step)]
        sample, watch.sample = watch.sample, None
        if sample is None:
            return
        self._open_samples -= 1
        try:
            for row in sample.rows:
                sample.after(step.optimizer, row, step.tensors[row.param])
        except Unmatched as reason:
            self._refuse(watch, _moment(step), str(reason))
            return
        arrived = functools.partial(
            self._judge, watch, sample, step.facts, _moment(step, watch.ids)
        )
        self.context.read_tensors(sample.close_after(), arrived)

    def _judge(
        self,
        watch: _Watch,
        sample: StepSample,
        facts: StepFacts,
        moment: Moment,
        arrays: list[Tensor],
    ) -> None:
        if watch.audit is None or watch.refused:
            return
        if facts.is_skipped:
            watch.checked_updates -= len(sample.rows)
            return
        sample.grad_scale = facts.grad_scale
        try:
            result = watch.audit.judge(sample, arrays, moment)
        except Unmatched as reason:
            self._refuse(watch, moment, str(reason), isinstance(reason, Departs))
            return
        except Exception as error:  # a registered oracle, or odd settings: the others go on
            self._refuse(watch, moment, f"its oracle failed ({type(error).__name__}: {error})")
            return
        watch.budget.charge_batches(result.batches)
        watch.checked_updates -= result.inconclusive
        self.context.emit(
            UpdateChecked(
                step=moment.step,
                track=moment.track,
                groups=result.groups,
                checked_updates=watch.checked_updates,
                updates=watch.updates,
            )
        )
        if result.lost:
            self.context.emit(result.lost)
        if result.mismatch:
            self.context.emit(result.mismatch)
            self.context.alarm()

    def _refuse(self, watch: _Watch, moment: Moment, reason: str, is_variant: bool = False) -> None:
        watch.refused = True
        since = f" from step {moment.step} on" if moment.track_step else ""
        text = f"the updates of {moment.optimizer}{since}: {reason}"
        self.context.unchecked(f"updates {moment.optimizer} {reason}", text)
        groups = [
            GroupCheck(group=group, state="unchecked", reason=reason)
            for group in range(len(moment.group_names))
        ]
        self.context.emit(
            UpdateChecked(
                step=moment.step, track=moment.track, groups=groups, is_variant=is_variant
            )
        )


def _refuse_races(step: LiveStep, watch: _Watch) -> None:
    """In Hogwild training, another thread's step lands between our two readings."""
    thread = threading.get_ident()
    for track in {step.facts.track, *step.facts.params[0].tracks}:
        for other in track.state(_Watches).values():
            if other.thread != thread and other.thread in sys._current_frames():
                other.refused = True
                raise Unmatched("several threads update the same weights")
    watch.thread = thread


def _regroup(step: LiveStep, watch: _Watch) -> bool:
    """True if the groups are not as they were."""
    optimizer, watch.params = step.optimizer, step.facts.params
    ids = [param.id for param in watch.params]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if (ids, sizes) == (watch.ids, watch.sizes):
        return False
    active = [step.tensors[index] for index in step.facts.active]
    watch.ids, watch.sizes = ids, sizes
    watch.group_of = [group for group, size in enumerate(sizes) for _ in range(size)]
    watch.elements = sum(tensor.numel() for tensor in active)
    match = match_optimizer(optimizer, is_user_class, _is_patched(type(optimizer)))
    if watch.audit is None:
        watch.audit = Audit(Examiner(match, any(tensor.dim() > 1 for tensor in active)))
    return True


def _moment(step: LiveStep, ids: list[int] | None = None) -> Moment:
    groups = step.optimizer.param_groups
    return Moment(
        step=step.facts.step,
        track=step.facts.track.id,
        track_step=step.calls,
        optimizer=type(step.optimizer).__name__,
        group_names=[str(group.get("name", index)) for index, group in enumerate(groups)],
        ids=ids or [],
        place=step.facts.place,
    )


def _is_patched(kind: Any) -> bool:
    step = kind.step
    while step is not None:
        if hasattr(step, "__code__") and is_user_file(step.__code__.co_filename):
            return True
        step = getattr(step, "__wrapped__", None)
    return False
