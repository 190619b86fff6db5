"""Follows the loss of each model that a run trains, for the rules that judge how it goes."""

import math
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from ..bounded import BoundedDict
from ..records.base import Place
from ..records.loop import Backward, Step
from ..records.names import MAX_TRACKS
from ..records.setup import Setup
from ..records.trends import LossSample
from .base import Context, Rule

MAX_COURSES = 64
MAX_POINTS = 256  # and as many levels
LEVEL_STEPS = 5  # a course is judged this often
# Standardised inputs stay far below this, and raw pixels, prices and counts do not.
LARGE_INPUT = 100

Item = TypeVar("Item")
TermName = tuple[str, Place | None]  # a loss function, and the line that calls it


class Losses(NamedTuple):
    """As in `LossTerm`."""

    loss: float = 0.0
    constant: float = 0.0
    floor: float = 0.0


class Level(NamedTuple):
    step: int
    track_step: int
    loss: float
    rate: float  # the highest of the groups'


class Point(NamedTuple):
    """A step whose targets were sampled."""

    step: int
    loss: float  # the whole step's
    terms: dict[TermName, Losses]  # summed over the backwards
    is_whole: bool
    is_rough: bool


class Ratio(NamedTuple):
    """A mean loss beside a constant prediction's on the same batches."""

    loss: float
    constant: float
    floor: float
    error: float  # the standard error of `value`

    @property
    def value(self) -> float:
        return self.loss / self.constant


def ratio_of(points: Sequence[Point], name: TermName) -> Ratio | None:
    rows = [point.terms[name] for point in points if name in point.terms]
    if (count := len(rows)) < 2:
        return None
    loss, constant, floor = (sum(column) / count for column in zip(*rows, strict=True))
    spread = math.hypot(*(row.loss - row.constant * loss / constant for row in rows))
    return Ratio(loss, constant, floor, spread / math.sqrt(count * (count - 1)) / constant)


def last(count: int, items: deque[Item]) -> list[Item]:
    return list(islice(reversed(items), count))[::-1]


def _point(samples: list[LossSample], loss: float) -> Point:
    found = [term for sample in samples for term in sample.terms]
    terms: dict[TermName, Losses] = {}
    for term in found:
        name = term.function, term.place
        own, best, floor = terms.get(name, Losses())
        terms[name] = Losses(own + term.loss, best + term.constant, floor + term.floor)
    is_whole = all(sample.is_whole for sample in samples)
    return Point(samples[0].step, loss, terms, is_whole, any(term.is_rough for term in found))


def terms_in(points: Sequence[Point]) -> list[TermName]:
    return list(dict.fromkeys(name for point in points for name in point.terms))


@dataclass(eq=False)
class Course:
    """The training of the optimizers that one loss feeds."""

    key: Hashable
    tracks: list[int]
    params: frozenset[int]
    place: Place | None  # of the backward
    first: list[Step] = field(default_factory=list)  # these two have a step of each track
    latest: list[Step] = field(default_factory=list)
    levels: deque[Level] = field(default_factory=lambda: deque(maxlen=MAX_POINTS))
    points: deque[Point] = field(default_factory=lambda: deque(maxlen=MAX_POINTS))
    waiting: list[LossSample] = field(default_factory=list)  # for their step
    successor: "Course | None" = None  # a later one that trains some of the same parameters
    is_exempt: bool = False  # its loss is not meant to fall
    state: Any = None  # the rule's own


class CourseRule(Rule):
    """Judges each course on its sampled steps, and every few steps between them."""

    reads = (LossSample, Step, Backward, Setup)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.courses: BoundedDict[Hashable, Course] = BoundedDict(MAX_COURSES)
        self._steps: BoundedDict[int, Step] = BoundedDict(MAX_TRACKS)
        self._led_by: BoundedDict[int, Course] = BoundedDict(MAX_COURSES)  # by its first track
        self._due: dict[Course, None] = {}  # to be judged once their step is over
        self._step = 0
        # By track: the parameters that its last backward reached, those nearest the loss first.
        self._reached: BoundedDict[int, list[int]] = BoundedDict(MAX_TRACKS)
        self._setups: BoundedDict[str, Setup] = BoundedDict(MAX_COURSES)

    def judge(self, course: Course) -> None:
        raise NotImplementedError

    def left_behind(self, course: Course) -> None:
        """Another model has begun to train since this one's last sample."""

    def observe(self, record: LossSample | Step | Backward | Setup) -> None:
        if isinstance(record, Setup):
            self._setups[record.model] = record
            return
        if record.step > self._step:
            due, self._due = self._due, {}
            for course in due:
                self._advance(course)
            self._step = record.step
        if isinstance(record, Step):
            self._steps[record.track] = record
            if record.track_step == 0 and record.track not in self._led_by:
                self._make_way(self.names.params_of(record.track))  # it may never be sampled
            if record.track_step % LEVEL_STEPS == 0 and record.track in self._led_by:
                self._due[self._led_by[record.track]] = None
        elif isinstance(record, Backward):
            if record.tracks and record.params:
                self._reached[min(record.tracks)] = record.params
        else:
            course = self._course_of(record)
            self._due[course] = None
            course.waiting.append(record)

    def _course_of(self, sample: LossSample) -> Course:
        # Where a GAN detaches nothing, both losses reach both optimizers.
        several = len(sample.tracks) > 1
        key = (tuple(sample.tracks), sample.place if several else None)
        course = self.courses.get(key)
        if course is None:
            params = frozenset().union(*map(self.names.params_of, sample.tracks))
            course = Course(key, sample.tracks, params, sample.place)
            for other in self._make_way(params):
                other.successor = course
        self.courses[key] = self._led_by[sample.tracks[0]] = course
        # Two losses that take turns at the same weights may be rivals, as a GAN's are.
        for each in filter(None, (course, course.successor)):
            if (course.successor or sample.maximizes) and not each.is_exempt:
                each.is_exempt = True
                self.withdraw(each.key)
        return course

    def _make_way(self, params: frozenset[int]) -> list[Course]:
        """A new optimizer may mend what an earlier one left. Returns those that it follows."""
        earlier = []
        for other in self.courses.values():
            if not params.isdisjoint(other.params):
                earlier.append(other)
                self.withdraw(other.key)
            elif other.levels and not other.waiting:
                self.left_behind(other)
        return earlier

    def _advance(self, course: Course) -> None:
        samples, course.waiting = course.waiting, []
        steps = (self._steps.get(track) for track in course.tracks)
        latest = [step for step in steps if step and step.step == self._step]
        loss = latest[0].loss if latest else None
        if course.is_exempt or course.successor or loss is None or not math.isfinite(loss):
            return
        course.first, course.latest = course.first or latest, latest
        rate = max((rate or 0.0 for step in latest for rate in step.lrs), default=0.0)
        course.levels.append(Level(self._step, latest[0].track_step, loss, rate))
        if samples:
            course.points.append(_point(samples, loss))
        self.judge(course)

    def reached(self, course: Course) -> list[int]:
        """The parameters that its loss reaches, those nearest the loss first."""
        return self._reached.get(course.tracks[0], [])

    def models(self, course: Course) -> list[str]:
        infos = (self.names.params.get(param) for param in course.latest[0].params)
        return list(dict.fromkeys(info.model for info in infos if info and info.model))

    def subject(self, course: Course) -> str:
        return " and ".join(self.models(course)[:2]) or self.names.track(course.tracks[0])

    def large_inputs(self, course: Course) -> list[str]:
        """A line of evidence, if the first batch was far from standardised."""
        setups = filter(None, map(self._setups.get, self.models(course)))
        for tensor in (tensor for setup in setups for tensor in setup.batch):
            low, high = tensor.low or 0.0, tensor.high or 0.0
            if "float" in tensor.dtype and max(-low, high) > LARGE_INPUT:
                return [f"in the first batch, {tensor.name} ranges from {low:.3g} to {high:.3g}"]
        return []
