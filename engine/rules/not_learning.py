import math
from dataclasses import dataclass
from itertools import islice
from statistics import fmean, median

from ..records.run import RunEnded
from .courses import Course, CourseRule, Point, Ratio, TermName, last, ratio_of, terms_in

FLAT_STEPS = 500  # counted from the end of any warm-up
# Models that learn nothing get 1.004 times the constant's loss or more, and a weak signal 0.985.
FLAT_RATIO = 0.995
SURELY_ABOVE = 0.99  # with two standard errors taken off
LEARNED_RATIO = 0.9
RECENT_POINTS = 16  # enough for a standard error
MARGIN_RATIO = 1.25  # a classifier that ignores its input soon comes nearer to chance than this
CLASS_LOSSES = ("cross_entropy", "nll_loss")
STILL_FALLING = 0.95  # from one half of the judged steps to the next
RISING_RATE = 1.001  # smaller rises may add up to this
# The share of a weight's norm by which a step moves it, under rates that work.
SMALL_MOVE, LARGE_MOVE = 1e-5, 1e-1


@dataclass(slots=True)
class _Progress:
    top_rate: float = 0.0
    warmed_at: int = 0  # the `track_step` of the last rise to a new height
    has_learned: bool = False


class NotLearning(CourseRule):
    name = "not-learning"
    summary = "the loss is no better than a constant prediction's"
    superseded_by = (
        "non-finite",
        "dead-units",
        "vanishing-gradient",
        "loss-divergence",
        "wrong-labels",
        "wrong-loss-input",
        "loss-broadcast",
        "zero-lr",
        "wrong-schedule",
        "not-optimized",
        "no-gradient",
        "stale-gradient",
        "lost-gradient",
        "scaled-clip",
        "wrong-backward",
        "update-mismatch",
        "update-lost",
    )
    explanation = f"""\
After {FLAT_STEPS} steps or more, the loss was still at least {FLAT_RATIO} times that of the best
constant prediction: the labels' frequencies, or each target column's mean (its median, for L1).
Such a model makes no use of its inputs, however far its loss fell on the way. Class weights, label
smoothing and ignored labels are allowed for. While the run goes on this is only a suspicion, since
a plateau may end.

It judges each model apart, where its loss is a weighted sum of torch's cross-entropy, binary
cross-entropy, MSE, L1 and Huber losses. Any other loss that has not fallen is listed as unchecked.
It stays quiet during a warm-up, while the loss still falls, for a model that has once done clearly
better, for targets that are all equal, for a GAN, and for a class loss that has been far above
chance from the start, as one with a margin is.

Check that each input still goes with its label, then try to overfit one batch. On random labels, as
in a benchmark, the finding is true and harmless: pass `--ignore not-learning`.
"""

    def judge(self, course: Course) -> None:
        progress = course.state = course.state or _Progress()
        now = course.levels[-1]
        if now.rate > RISING_RATE * progress.top_rate:
            progress.top_rate, progress.warmed_at = now.rate, now.track_step
        if progress.has_learned or not course.points or course.points[-1].step != now.step:
            return
        points, recent = list(course.points), last(RECENT_POINTS, course.points)
        if len(recent) == RECENT_POINTS and not any(point.is_rough for point in recent):
            progress.has_learned = _is_below(recent, LEARNED_RATIO)
        flat = None
        if now.track_step - progress.warmed_at >= FLAT_STEPS and not progress.has_learned:
            # The way down to the constant would hide a weak signal.
            judged = points[len(points) // 3 :]
            flat = None if _is_below(recent, FLAT_RATIO) else _flat_terms(judged)
        if flat and not self._may_have_a_margin(course, flat):
            self._suspect(course, flat, judged[0].step)
        else:
            self.withdraw(course.key)

    def _may_have_a_margin(self, course: Course, flat: dict[TermName, Ratio]) -> bool:
        """A loss such as ArcFace's takes a margin off the right class's logit. It starts far above
        chance, and may stay there for long while the model learns."""
        return (
            any(name in CLASS_LOSSES and r.value > MARGIN_RATIO for (name, _), r in flat.items())
            and (course.first[0].loss or 0.0) > STILL_FALLING * _recent_loss(course)
            and _usual_move(course) >= SMALL_MOVE
            and not self.large_inputs(course)
        )

    def _suspect(self, course: Course, flat: dict[TermName, Ratio], since: int) -> None:
        first, now, subject = course.first[0], course.levels[-1], self.subject(course)
        evidence = [
            f"from step {since} to {now.step}, {function} averages {ratio.loss + ratio.floor:.4g}; "
            f"the best constant gets {ratio.constant + ratio.floor:.4g} on the same batches"
            for (function, _), ratio in flat.items()
        ]
        move, inputs = _usual_move(course), self.large_inputs(course)
        if not math.isnan(move):
            evidence.append(f"at lr {now.rate:.3g}, a step moves a weight by {move:.1g} of itself")
        if move < SMALL_MOVE:
            remedy = "The weights hardly move: raise the learning rate, and check its schedule."
        elif inputs:
            remedy = "Standardise the data."
        elif move > LARGE_MOVE:
            remedy = "Each step overwrites much of the weights: lower the learning rate."
        else:
            remedy = (
                "The weights move, so check that each input still goes with its label, and that "
                "no layer mixes up the batch and time dimensions."
            )
        self.suspect(
            course.key,
            first.step,
            f"After {now.track_step - first.track_step + 1:,} steps, {subject} does no better than "
            "a prediction that ignores its input.",
            place=next(iter(flat))[1] or course.place,
            concerns=course.params.union(self.reached(course)),
            subjects=[subject],
            evidence=[*evidence, *inputs],
            remedy=f"{remedy} If the labels are random on purpose, pass --ignore not-learning.",
        )

    def finish(self, end: RunEnded) -> None:
        for course in self.courses.values():
            if _is_unjudged(course):
                self.context.findings.unchecked(
                    self.name,
                    f"{self.name}: the loss of {self.subject(course)} has not fallen, and has no "
                    "readable targets by which to judge it",
                )


def _is_below(points: list[Point], line: float) -> bool:
    """Whether some term is, beyond doubt."""
    ratios = filter(None, (ratio_of(points, name) for name in terms_in(points)))
    return any(ratio.value + 3 * ratio.error < line for ratio in ratios)


def _flat_terms(points: list[Point]) -> dict[TermName, Ratio] | None:
    """None unless every term stays at its constant's loss, or above."""
    unread = sum(not point.is_whole or point.loss <= 0 for point in points)
    if unread > len(points) // 20:  # an odd batch may have no labels
        return None
    flat, middle = {}, len(points) // 2
    for name in terms_in(points):
        parts = (points, points[:middle], points[middle:])
        whole, early, late = (ratio_of(part, name) for part in parts)
        if not (whole and early and late):
            return None
        doubt = 2 * math.hypot(early.error, late.error)
        is_falling = late.value + doubt < STILL_FALLING * early.value
        if is_falling or whole.value < FLAT_RATIO or whole.value - 2 * whole.error < SURELY_ABOVE:
            return None
        flat[name] = whole
    return flat


def _is_unjudged(course: Course) -> bool:
    """A loss that has fallen needs no remark, nor does one that goes below 0, as in RL."""
    if not course.levels or course.is_exempt or course.successor:
        return False
    start = max(course.first[0].loss or 0.0, *(level.loss for level in islice(course.levels, 3)))
    return (
        course.levels[-1].track_step - course.state.warmed_at >= FLAT_STEPS
        and not any(point.terms for point in last(RECENT_POINTS, course.points))
        and all(level.loss > 0 for level in course.levels)
        and _recent_loss(course) > STILL_FALLING * start
    )


def _recent_loss(course: Course) -> float:
    return fmean(level.loss for level in last(RECENT_POINTS, course.levels))


def _usual_move(course: Course) -> float:
    """The median share of its norm by which the latest step moved a weight."""
    moves = [
        delta / norm
        for step in course.latest
        for delta, norm in zip(step.delta_norms, step.weight_norms, strict=False)
        if norm
    ]
    return median(moves) if moves else math.nan
