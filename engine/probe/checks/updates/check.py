"""Holds each optimizer step against its oracle, within a budget."""

from __future__ import annotations

import functools
import random
import sys
import threading
from typing import TYPE_CHECKING, Any

from ....oracles.examiner import Examiner
from ....oracles.matching import Unmatched, match_optimizer
from ....records.updates import GroupCheck, UpdateChecked
from ...script.frames import is_user_file
from ...tensors.readback import Values
from ...training.check import Check, Stretch, Update
from .audit import Audit, Moment
from .budget import Allowance, Budget
from .step_sample import Reading

if TYPE_CHECKING:
    from ...session import Probe


class _Watch:
    """What is known about one optimizer. It refers to none of the script's objects."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.audit: Audit | None = None
        self.refused = False
        self.thread = threading.get_ident()
        self.sizes: list[int] = []  # of the groups
        self.ids: list[int] = []
        self.group_of: list[int] = []
        self.elements = 0
        self.updates = self.checked_updates = 0


class UpdateCheck(Check):
    name = "update-mismatch and update-lost"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._allowance = Allowance()
        self._chance = random.Random(0)
        self._updates = self._checked_updates = 0

    def before_update(self, update: Update) -> None:
        watches = update.track.notes.setdefault(self, {})  # a wrapper's share its track
        key = (id(update.optimizer), type(update.optimizer))
        watch = watches.get(key)
        if watch is None:
            watch = watches[key] = _Watch(Budget(self._allowance, self._chance))
        if watch.refused or not update.active:
            return
        try:
            self._read_before(update, watch)
        except Unmatched as reason:
            self._refuse(watch, _moment(update), str(reason))

    def _read_before(self, update: Update, watch: _Watch) -> None:
        self._refuse_races(update, watch)
        optimizer, active = update.optimizer, update.active
        ids = [param.id for param in update.params]
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        regrouped = ids != watch.ids or sizes != watch.sizes
        if regrouped:
            watch.ids, watch.sizes = ids, sizes
            watch.group_of = [group for group, size in enumerate(sizes) for _ in range(size)]
            watch.elements = sum(update.tensors[index].numel() for index in active)
            match = match_optimizer(optimizer, _is_own, _is_patched(type(optimizer)))
            if watch.audit is None:
                has_matrix = any(update.tensors[index].dim() > 1 for index in active)
                watch.audit = Audit(Examiner(match, has_matrix))
        assert watch.audit is not None
        watch.updates += len(active)
        self._updates += len(active)
        chosen = watch.budget.choose(active, watch.elements, regrouped)
        if not chosen:
            return
        reading = Reading(optimizer, watch.audit.examiner.match, update.grad_scale, len(chosen))
        for index in (active[position] for position in chosen):
            group = watch.group_of[index]
            reading.before(optimizer, index, group, update.tensors[index], self._chance)
        reading.close_before()
        watch.checked_updates += len(chosen)
        self._checked_updates += len(chosen)
        update.notes[self] = (watch, reading)

    def _refuse_races(self, update: Update, watch: _Watch) -> None:
        """In Hogwild training, another thread's step lands between our two readings."""
        thread = threading.get_ident()
        if thread == watch.thread and len(update.params[0].tracks) <= 1:
            return
        for track in {update.track, *update.params[0].tracks}:
            for other in track.notes.get(self, {}).values():
                if other.thread != thread and other.thread in sys._current_frames():
                    other.refused = True
                    raise Unmatched("several threads update the same weights")
        watch.thread = thread

    def after_update(self, update: Update) -> None:
        if self not in update.notes:
            return
        watch, reading = update.notes.pop(self)
        try:
            for row in reading.rows:
                reading.after(update.optimizer, row, update.tensors[row.param])
        except Unmatched as reason:
            self._refuse(watch, _moment(update), str(reason))
            return
        arrived = functools.partial(self._judge, watch, reading, _moment(update, watch.ids))
        self.probe.readback.later(reading.close_after(), arrived)

    def _judge(self, watch: _Watch, reading: Reading, moment: Moment, arrays: list[Values]) -> None:
        if watch.audit is None or watch.refused:
            return
        try:
            result = watch.audit.judge(reading, arrays, moment)
        except Unmatched as reason:
            self._refuse(watch, moment, str(reason))
            return
        except Exception as error:  # a registered oracle, or odd settings: the others go on
            self._refuse(watch, moment, f"its oracle failed ({type(error).__name__}: {error})")
            return
        watch.budget.charge_batches(result.batches)
        watch.checked_updates -= result.inconclusive
        self.probe.emit(
            UpdateChecked(
                step=moment.step,
                track=moment.track,
                groups=result.groups,
                checked_updates=watch.checked_updates,
                updates=watch.updates,
            )
        )
        if result.lost:
            self.probe.emit(result.lost)
        if result.mismatch:
            self.probe.emit(result.mismatch)
            self.probe.alarm()

    def _refuse(self, watch: _Watch, moment: Moment, reason: str) -> None:
        watch.refused = True
        since = f" from step {moment.step} on" if moment.track_step else ""
        text = f"the updates of {moment.optimizer}{since}: {reason}"
        self.probe.unchecked(f"updates {moment.optimizer} {reason}", text)
        groups = [
            GroupCheck(group=group, state="unchecked", reason=reason)
            for group in range(len(moment.group_names))
        ]
        self.probe.emit(UpdateChecked(step=moment.step, track=moment.track, groups=groups))

    def cruised(self, stretch: Stretch) -> None:
        for watch in stretch.track.notes.get(self, {}).values():
            if not watch.refused:
                watch.updates += stretch.steps * len(stretch.params)
                self._updates += stretch.steps * len(stretch.params)
                watch.budget.rest(stretch.steps)

    def finish(self) -> None:
        checked, updates = self._checked_updates, self._updates
        if checked < updates:
            self.probe.unchecked(
                "update coverage",
                f"some steps, by design: {checked:,} of {updates:,} parameter updates "
                f"({checked / updates:.1%}) were checked in rotation, to keep the run fast",
            )


def _moment(update: Update, ids: list[int] | None = None) -> Moment:
    groups = update.optimizer.param_groups
    return Moment(
        step=update.step,
        track=update.track.id,
        track_step=update.track_step,
        optimizer=type(update.optimizer).__name__,
        group_names=[str(group.get("name", index)) for index, group in enumerate(groups)],
        ids=ids or [],
        place=update.place,
    )


def _is_own(kind: type) -> bool:
    if kind.__module__ in ("__main__", "__mp_main__"):
        return True
    module = sys.modules.get(kind.__module__)
    if module is None:  # run from a path or a string, and forgotten since
        return True
    return is_user_file(getattr(module, "__file__", None) or "<built in>")


def _is_patched(kind: Any) -> bool:
    step = kind.step
    while step is not None:
        if hasattr(step, "__code__") and is_user_file(step.__code__.co_filename):
            return True
        step = getattr(step, "__wrapped__", None)
    return False
