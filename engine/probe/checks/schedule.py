"""Follows each learning-rate scheduler, by reading where it stands at its optimizer's steps."""

import sys
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...records.base import Place
from ...records.logs import PlannedSteps
from ...records.schedules import OrphanedScheduler, RestartedSchedule, SchedulerPace
from ..compat import schedulers
from ..compat.schedulers import Length
from ..training.check import Check
from ..training.context import MAX_REST_STEPS, Context
from ..training.events import (
    Exit,
    LiveStep,
    LoopCall,
    OptimizerBuilt,
    OptimizerLoad,
    SchedulerBuilt,
)
from ..training.parameters import Track, tensors_of

MAX_SCHEDULERS = 512  # alive at once
FIRST_REPORT_STEPS = 8  # the pace is sent then, and whenever the count has doubled
LOOK_STEPS = 4  # between rests; a new estimate of the run's length takes three
ORPHANED_MOVES = 3  # one could be the last of a phase that is over


class _Loaded(NamedTuple):
    """The rates of the first group in an optimizer's loaded state."""

    lr: float
    initial_lr: float
    place: Place | None


@dataclass(slots=True, eq=False)
class _Schedule:
    scheduler: weakref.ref[Any]
    kind: str
    place: Place | None
    # From its optimizer's first step on:
    track: int = -1
    first_step: int = 0
    first_position: float = 0
    length: Length | None = None
    steps: int = 0
    moves: int = 0
    quick_moves: int = 0
    position: float = 0
    moved_at: int = 0  # the step that first found it there
    next_report: int = FIRST_REPORT_STEPS
    estimate: int | None = None  # of the run's steps, from its latest move
    planned: int | None = None  # the latest estimate that two moves in a row agreed on
    restart: RestartedSchedule | None = None  # sent if it then goes on from 0
    orphaned: OrphanedScheduler | None = None  # as sent


@dataclass(slots=True)
class _Rival:
    """A scheduler of another optimizer, which holds some of the same parameters."""

    schedule: _Schedule
    # Since that optimizer last stepped, or this one's rate changed:
    since: tuple[Any, ...] = ()
    position: float | None = None
    moves: int = 0
    first_step: int = 0


@dataclass(slots=True)
class _Links:
    """Of one track."""

    version: int = 0
    own: list[_Schedule] = field(default_factory=list)
    rivals: list[_Rival] = field(default_factory=list)


class ScheduleCheck(Check):
    name = "wrong-schedule"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._schedules: list[_Schedule] = []
        self._version = 0  # changes with that list
        self._loaded: weakref.WeakKeyDictionary[Any, _Loaded] = weakref.WeakKeyDictionary()
        self._planned: int | None = None
        self._may_rest_at = 0

    def loop_call(self, call: LoopCall) -> None:
        if isinstance(call, SchedulerBuilt):
            self._built(call.scheduler, call.place)
        elif isinstance(call, OptimizerBuilt):
            self.context.wake()
        elif isinstance(call, OptimizerLoad):
            lr, initial_lr = call.saved.lr, call.saved.initial_lr
            if lr is not None and initial_lr is not None:
                self._loaded[call.optimizer] = _Loaded(lr, initial_lr, call.place)

    def _built(self, scheduler: Any, place: Place | None) -> None:
        """A `SequentialLR` takes the place of its parts."""
        parts = set(map(id, schedulers.parts(scheduler)))
        earlier, self._schedules = self._schedules, []
        for schedule in earlier:
            if (other := schedule.scheduler()) is None:
                self._report(schedule, is_last=True)
            elif id(other) not in parts and other is not scheduler:
                self._schedules.append(schedule)
        if len(self._schedules) < MAX_SCHEDULERS:
            self._schedules.append(
                _Schedule(weakref.ref(scheduler), type(scheduler).__name__, place)
            )
        self._version += 1
        self.context.wake()

    def step_began(self, step: LiveStep) -> None:
        if not self._schedules:
            self.context.rest(sys.maxsize)
            return
        facts = step.facts
        if not facts.is_main:
            return
        links = facts.track.state(_Links)
        if links.version != self._version:
            self._link(links, step)
        for schedule in links.own:
            scheduler = schedule.scheduler()
            position = None if scheduler is None else schedulers.position(scheduler)
            if position is not None:
                self._follow(schedule, position, step)
        for rival in links.rivals:
            self._follow_rival(rival, links, step)
        if facts.step >= self._may_rest_at:
            self._rest_if_steady(facts.step)

    def _rest_if_steady(self, now: int) -> None:
        """One that moves on every step is neither slow nor orphaned."""
        self._may_rest_at = now + LOOK_STEPS
        alive = (schedule for schedule in self._schedules if schedule.scheduler() is not None)
        if all(s.quick_moves >= FIRST_REPORT_STEPS and s.moved_at >= now - 1 for s in alive):
            self.context.rest(steps := min(now // 2, MAX_REST_STEPS))
            self._may_rest_at += steps

    def _link(self, links: _Links, step: LiveStep) -> None:
        links.version, links.own = self._version, []
        known, links.rivals = {rival.schedule: rival for rival in links.rivals}, []
        held, groups = set(map(id, step.tensors)), step.optimizer.param_groups
        for schedule in self._schedules:
            optimizer = _optimizer_of(schedule)
            # A wrapper shows the groups of the optimizer inside it.
            its_groups = getattr(optimizer, "param_groups", None) or [{"params": []}]
            if its_groups[0] is groups[0] or _is_inside(optimizer, step.facts.track):
                links.own.append(schedule)
            elif not held.isdisjoint(map(id, tensors_of(its_groups))):
                links.rivals.append(known.get(schedule) or _Rival(schedule))

    def _follow(self, schedule: _Schedule, position: float, step: LiveStep) -> None:
        if not schedule.steps:
            self._begin(schedule, position, step)
        elif position != schedule.position:
            self._moved(schedule, position, step.facts.step)
        schedule.steps += 1
        if schedule.steps == schedule.next_report:
            schedule.next_report *= 2
            self._report(schedule, is_last=False)
        if orphaned := schedule.orphaned:  # the two optimizers only take turns
            schedule.orphaned = None
            self.context.emit(replace(orphaned, moves=0))

    def _begin(self, schedule: _Schedule, position: float, step: LiveStep) -> None:
        """Not when it is built, since a script may then load it, set it or replay its steps."""
        scheduler, now = schedule.scheduler(), step.facts.step
        schedule.track, schedule.length = step.facts.track.id, schedulers.declared_length(scheduler)
        schedule.first_step = schedule.moved_at = now
        schedule.first_position = schedule.position = position
        loaded = None if step.calls else self._loaded.get(step.optimizer)
        base_lr, first_lr = schedulers.base_rate(scheduler), schedulers.last_rate(scheduler)
        if loaded and position == 0 and base_lr and first_lr is not None:
            if schedulers.has_memory(scheduler):
                schedule.restart = RestartedSchedule(
                    step=now,
                    track=schedule.track,
                    scheduler=schedule.kind,
                    saved_lr=loaded.lr,
                    saved_initial_lr=loaded.initial_lr,
                    base_lr=float(base_lr),
                    first_lr=float(first_lr),
                    place=schedule.place,
                    loaded_at=loaded.place,
                )

    def _moved(self, schedule: _Schedule, position: float, now: int) -> None:
        advance, steps = position - schedule.position, now - schedule.moved_at
        schedule.position, schedule.moved_at = position, now
        schedule.moves += 1
        schedule.quick_moves += steps == 1
        if schedule.restart:
            # `step(epoch)` would have jumped. Accelerate steps it once for each rank.
            if advance in (1, self.loop.world_size):
                self.context.emit(schedule.restart)
            schedule.restart = None
        if length := schedule.length:
            estimate = None
            # A length that may be in batches, at the pace of epochs, is no plan to rely on.
            is_doubtful = steps > 1 and (length.counts_batches or length.steps % steps == 0)
            if advance > 0 and not is_doubtful:
                estimate = now + round((length.steps - position) * steps / advance)
            if estimate == schedule.estimate != schedule.planned:
                schedule.planned = estimate
                self._plan(now)
            schedule.estimate = estimate

    def _plan(self, now: int) -> None:
        """The longest of the plans that the run has not passed."""
        plans = (s.planned for s in self._schedules if s.planned and s.scheduler() is not None)
        planned = max((plan for plan in plans if plan > now), default=None)
        if planned != self._planned:
            self._planned = planned
            self.context.emit(PlannedSteps(total_steps=planned, source="scheduler"))

    def _follow_rival(self, rival: _Rival, links: _Links, step: LiveStep) -> None:
        schedule, scheduler = rival.schedule, rival.schedule.scheduler()
        lr = step.optimizer.param_groups[0].get("lr")
        if scheduler is None or not isinstance(lr, float):
            return
        since = schedule.steps, lr, sum(own.moves for own in links.own)
        position = schedulers.position(scheduler)
        if since != rival.since:
            rival.since, rival.moves = since, 0
        elif position != rival.position:
            rival.first_step = rival.first_step if rival.moves else step.facts.step
            rival.moves += 1
            if rival.moves == ORPHANED_MOVES and not schedule.orphaned:
                schedule.orphaned = OrphanedScheduler(
                    step=rival.first_step,
                    track=step.facts.track.id,
                    scheduler=schedule.kind,
                    moves=rival.moves,
                    lr=float(lr),
                    scheduled_lr=schedulers.last_rate(scheduler),
                    place=schedule.place,
                )
                self.context.emit(schedule.orphaned)
        rival.position = position

    def script_ended(self, ending: Exit) -> None:
        for schedule in self._schedules:
            self._report(schedule, is_last=not ending.was_stopped)

    def _report(self, schedule: _Schedule, is_last: bool) -> None:
        if schedule.steps < FIRST_REPORT_STEPS:
            return
        length = schedule.length
        self.context.emit(
            SchedulerPace(
                step=schedule.first_step,
                track=schedule.track,
                scheduler=schedule.kind,
                optimizer_steps=schedule.steps,
                moves=schedule.moves,
                quick_moves=schedule.quick_moves,
                length=length and length.steps - int(schedule.first_position),
                counts_batches=bool(length and length.counts_batches),
                is_last=is_last,
                place=schedule.place,
            )
        )


def _optimizer_of(schedule: _Schedule) -> Any:
    scheduler = schedule.scheduler()
    return None if scheduler is None else vars(scheduler).get("optimizer")


def _is_inside(optimizer: Any, track: Track) -> bool:
    """It is the track's optimizer, or one that that holds."""
    outer = track.optimizer()
    return optimizer is not None and (
        optimizer is outer
        or any(value is optimizer for value in getattr(outer, "__dict__", {}).values())
    )
