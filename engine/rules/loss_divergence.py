import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median, median_low

from ..records.loop import Step
from .courses import Course, CourseRule, Level, Point, last
from .superseding import Explained
from .weight_growth import usual_norm

HIGH_STEPS = 80  # a spike passes sooner
LEVEL_POINTS = 5  # their median is the loss's level, which one odd batch does not move
# Beside a constant prediction's loss. A curriculum or a TD loss may rise far, but stays below it.
LOW_RATIO, HIGH_RATIO = 0.85, 2.0
RISE = 2.0  # of the whole loss since its best; a term that is subtracted may climb by design
GROWTH = 2.0  # of some weight's norm since then
# For a loss that was never seen to be low: since the first step, and of all the weights together.
BLIND_RISE, BLIND_GROWTH = 100.0, 30.0
BLIND_RETURN = 10.0  # such a loss swings widely, and has come back only below this


@dataclass(slots=True)
class _Rise:
    best_loss: float = math.inf
    best_steps: list[Step] = field(default_factory=list)  # empty until the loss has been low
    best_rate: float = 0.0
    high_from: Level | None = None


class LossDivergence(CourseRule):
    name = "loss-divergence"
    summary = "the loss has blown up"
    superseded_by = ("non-finite", "stale-gradient", "wrong-backward", "update-mismatch", "zero-lr")
    explanation = f"""\
The loss had been well below that of the best constant prediction. It has now been over
{HIGH_RATIO:g} times that for {HIGH_STEPS} steps, and the norm of some weight has grown
{GROWTH:g}-fold since the loss was at its best. Where the targets cannot be read, or the loss never
fell, it must be {BLIND_RISE:g} times its first value, with the weights' norm grown
{BLIND_GROWTH:g}-fold. While the run goes on this is only a suspicion, since the loss may come back.

It judges each model apart. It stays quiet for a loss that rises and stays below a constant's, as in
a curriculum or in value learning, for a GAN, for an optimizer with `maximize=True`, and for a range
test that other training follows.

Lower the learning rate, check the schedule and the optimizer's settings, and clip the gradients.
"""

    def judge(self, course: Course) -> None:
        rise = course.state = course.state or _Rise()
        now, start = course.levels[-1], course.first[0].loss or 0.0
        level = median(each.loss for each in last(LEVEL_POINTS, course.levels))
        points = last(LEVEL_POINTS, course.points)
        pairs = [(ratio, point.loss) for point in points if (ratio := _ratio(point)) is not None]
        ratio, loss = median_low(pairs) if 2 * len(pairs) > LEVEL_POINTS else (None, 0.0)
        if ratio is not None and ratio < LOW_RATIO and 0 < level < rise.best_loss:
            rise.best_loss, rise.best_steps, rise.best_rate = level, course.latest, now.rate
        had_fallen = ratio is not None and bool(rise.best_steps)
        blind_rise = BLIND_RETURN if rise.high_from else BLIND_RISE
        line = RISE * rise.best_loss if had_fallen else blind_rise * start
        if not 0 < line < level or (ratio is not None and ratio <= HIGH_RATIO):
            rise.high_from = None
            self.withdraw(course.key)
            return
        if ratio is not None:
            line = max(line, HIGH_RATIO * loss / ratio)  # in the units of the step's loss
        rise.high_from = rise.high_from or _first_above(line, course)
        if now.track_step - rise.high_from.track_step < HIGH_STEPS:
            return
        growth = self._growth_since(rise.best_steps, course) if had_fallen else None
        if growth := growth or self._total_growth(course):
            self._suspect(course, rise, rise.high_from, level, ratio, growth)

    def left_behind(self, course: Course) -> None:
        """A range test raises the rate to its last step, and its model is then thrown away."""
        rates = [level.rate for level in last(LEVEL_POINTS, course.levels)]
        if len(rates) == LEVEL_POINTS and rates == sorted(set(rates)):
            self.withdraw(course.key)

    def _norms(self, steps: list[Step]) -> dict[int, float]:
        """A weight that grows from zero to an ordinary size has not blown up."""
        return {
            param: max(norm, usual_norm(info.shape))
            for step in steps
            for param, norm in zip(step.params, step.weight_norms, strict=False)
            if (info := self.names.params.get(param))
        }

    def _growth_since(self, steps: list[Step], course: Course) -> str | None:
        before, now = self._norms(steps), self._norms(course.latest)
        factors = (
            (norm / before[param], param) for param, norm in now.items() if before.get(param)
        )
        factor, param = max(factors, default=(0.0, 0))
        name, since = self.names.param(param), steps[0].step
        text = f"since step {since}, the norm of {name} has grown {factor:,.1f}-fold"
        return text if factor >= GROWTH else None

    def _total_growth(self, course: Course) -> str | None:
        before, now = self._norms(course.first), self._norms(course.latest)
        # The first step may itself have been a wild one.
        moved = math.hypot(*(step.delta_norm or 0.0 for step in course.first))
        usual = math.hypot(*(usual_norm(self.names.params[param].shape) for param in before))
        start = max(math.hypot(*before.values()) - moved, usual)
        factor = math.hypot(*now.values()) / start if start else 0.0
        text = f"since step {course.first[0].step}, the weights' norm has grown {factor:,.1f}-fold"
        return text if factor >= BLIND_GROWTH else None

    def _suspect(
        self,
        course: Course,
        rise: _Rise,
        onset: Level,
        level: float,
        ratio: float | None,
        growth: str,
    ) -> None:
        first, subject = course.first[0], self.subject(course)
        if rise.best_steps:
            was, was_at, was_rate = rise.best_loss, rise.best_steps[0].step, rise.best_rate
        else:
            was, was_at = first.loss or 0.0, first.step
            was_rate = max((rate or 0.0 for rate in first.lrs), default=0.0)
        evidence = [
            growth,
            f"lr was {was_rate:.3g} at step {was_at}, and {onset.rate:.3g} at step {onset.step}",
        ]
        if ratio is not None:
            evidence.insert(0, f"it is now {ratio:,.1f} times as bad as a constant prediction")
        inputs = self.large_inputs(course)
        if onset.rate > RISE * was_rate > 0:
            remedy = f"The loss rose with the learning rate: keep that nearer to {was_rate:.3g}."
        elif inputs:
            remedy = "Standardise the data, or lower the learning rate."
        else:
            remedy = "Lower the learning rate, and check the optimizer's other settings."
        track = self.names.tracks.get(course.tracks[0])
        self.suspect(
            course.key,
            onset.step,
            f"The loss of {subject} has diverged from step {onset.step}: it was {was:.3g} at step "
            f"{was_at}, and is {level:.3g} at step {course.levels[-1].step}.",
            place=(track and track.place) or course.place,
            concerns=course.params,
            explains=Explained(course.params),
            subjects=[subject],
            evidence=[*evidence, *inputs],
            remedy=f"{remedy} If it is meant to blow up, pass --ignore loss-divergence.",
        )


def _first_above(line: float, course: Course) -> Level:
    """Where the loss rose above the line for good. Targets may have been sampled long after."""
    first = course.levels[-1]
    for later, earlier in pairwise(reversed(course.levels)):
        if earlier.loss > line:
            first = earlier
        elif later.loss <= line:  # one low batch does not end it
            break
    return first


def _ratio(point: Point) -> float | None:
    terms = point.terms.values()
    return sum(t.loss for t in terms) / sum(t.constant for t in terms) if terms else None
