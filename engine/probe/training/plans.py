"""Works out how long the run will be, from a trainer or a progress bar. In doubt it is silent."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...records.base import Record
from ...records.logs import PlannedSteps
from ..script.loops import Stack, loops_around

MAX_BARS = 16  # that are open at once
MAX_MARKS = 4  # three moves: the first may be irregular, and the other two must be alike
MAX_DRIFT = 0.05  # of the steps since a pace was found; an epoch's last batch may be short
LOOK_STEPS = 16  # between looks at a bar whose pace is known


class Position(NamedTuple):
    done: float  # in its own unit
    total: float | None


class Mark(NamedTuple):
    """Where a bar stood as a step began, or how far both moved."""

    steps: int
    done: float


@dataclass(eq=False)
class Bar:
    """Anything that counts towards a total, in a unit that may or may not have to do with steps."""

    source: str
    is_open: Callable[[], bool]
    position: Callable[[], Position | None]
    start: float = 0
    stack: Stack = ()  # the calls under which it began
    is_iterated: bool = False  # it drives a loop, and is not moved by hand
    key: int = 0  # a later one with the same key is the same bar, now being iterated
    marks: list[Mark] = field(default_factory=list)  # one for each count that it has shown
    pace: Mark | None = None
    end: int = 0  # the step before which it will be full, once it has a pace
    is_useless: bool = False


class Plans:
    def __init__(self, emit: Callable[[Record], None]) -> None:
        self._emit = emit
        self._trainer: tuple[str, Callable[[], Position | None]] | None = None
        self._lead = -math.inf  # of the trainer's count over ours
        self._bars: list[Bar] = []  # outermost first
        self._said: tuple[str, int, int] | None = None  # the source, its total, and its lead

    def trainer_began(self, source: str, position: Callable[[], Position | None]) -> None:
        """`position` counts in steps."""
        self._trainer, self._lead = (source, position), -math.inf

    def bar_opened(self, bar: Bar) -> None:
        others = (other for other in self._bars if other.key != bar.key and other.is_open())
        self._bars = [*others, bar][-MAX_BARS:]

    def step_began(self, step: int) -> None:
        if not (self._trainer or self._bars or self._said):
            return
        plan = self._from_trainer(step) or self._from_bars(step)
        if plan == self._said:
            return
        if self._said and not (plan and plan[0] == self._said[0]):
            self._emit(PlannedSteps(total_steps=None, source=self._said[0], step=step))
        if plan:
            source, total, lead = plan
            own = step + lead if lead else None
            self._emit(PlannedSteps(total_steps=total, source=source, script_step=own, step=step))
        self._said = plan

    def _from_trainer(self, step: int) -> tuple[str, int, int] | None:
        """Its count gains on ours when a loss scale skips a step. If it falls behind, the trainer
        has stopped, or it counts something else."""
        if self._trainer:
            source, read = self._trainer
            done, total = read() or (0, None)
            if total and done < total and done - step >= self._lead:
                self._lead = lead = int(done) - step
                return source, int(total), lead
            self._trainer = None
        return None

    def _from_bars(self, step: int) -> tuple[str, int, int] | None:
        self._bars = bars = [bar for bar in self._bars if bar.is_open()]
        for bar in bars:
            if not bar.is_useless and not (bar.pace and step % LOOK_STEPS):
                _follow(bar, step)
        for bar in bars:
            if bar.is_useless or not (bar.pace or _borrow_pace(bar, bars)):
                continue
            if loops_around(bar.stack) != 0:  # it covers one round of a loop, such as an epoch
                continue
            mark = bar.marks[-1]
            is_resumed = bar.pace == (1, 1) and bar.start > 0
            lead = int(mark.done) - mark.steps if is_resumed else 0
            return bar.source, bar.end + lead, lead
        return None


def _follow(bar: Bar, step: int) -> None:
    """Finds the bar's pace, and gives the bar up if it has none or does not keep it."""
    position = bar.position()
    if position is None or not position.total:
        return
    marks, count = bar.marks, position.done
    if pace := bar.pace:
        passed = step - marks[-1].steps
        expected = (count - marks[-1].done) / pace.done * pace.steps
        bar.is_useless = abs(passed - expected) > pace.steps + MAX_DRIFT * passed
    elif not marks or count != marks[-1].done:
        marks.append(Mark(step, count))
        moves = [Mark(b.steps - a.steps, b.done - a.done) for a, b in itertools.pairwise(marks)]
        if len(moves) > 1 and moves[-1] == moves[-2] and moves[-1].done > 0:
            bar.pace = pace = moves[-1]
            # One that is moved at the top of the loop counts a step before it is done.
            is_early = not bar.is_iterated and marks[0].done - bar.start == pace.done
            marks[-1] = Mark(step, count - is_early * pace.done)
        else:
            bar.is_useless = len(marks) >= MAX_MARKS
    if pace:
        moves_left = math.ceil((position.total - marks[-1].done) / pace.done)
        bar.end = marks[-1].steps + moves_left * pace.steps


def _borrow_pace(outer: Bar, bars: list[Bar]) -> bool:
    """In its first round, a bar over epochs takes their length from the bar over the batches."""
    if outer.is_iterated and len(outer.marks) == 1 and (position := outer.position()):
        for inner in bars[bars.index(outer) + 1 :]:
            if inner.pace and position.total and loops_around(inner.stack) == 1:
                (first,) = outer.marks
                outer.pace = Mark(inner.end - first.steps, 1)
                outer.end = first.steps + math.ceil(position.total - first.done) * outer.pace.steps
                return True
    return False
