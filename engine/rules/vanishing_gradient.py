import math
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

from ..records.loop import Step
from .base import MAX_SUBJECTS
from .courses import Course, CourseRule, last, ratio_of, terms_in
from .superseding import Explained

# Of the largest gradient, by root mean square. Adam still rescues a layer that starts at 2e-6.
VANISHED = 1e-7
VANISHED_STEPS = 100
MIN_LAYERS = 2
# Layers lose 2 to 40 times each. A drop of more than this is a factor on a branch, and is meant.
MAX_DROP = 1_000
STILL = 1e-6  # the share of its norm by which a step may move a weight, beyond decay
COLLAPSED = 0.1  # a norm that decay has cut to this share only jitters around 0
LAPSES = 4  # looks in a row that end the trend; one batch may be odd
LEARNING_RATIO = 0.9  # of a constant's loss: below it, the input gets through by another way
RECENT_POINTS = 8


class _Weight(NamedTuple):
    param: int
    gradient: float  # its root mean square
    delta: float
    norm: float
    is_matrix: bool  # a norm layer can cancel the gradient of a bias


@dataclass(slots=True)
class _Streak:
    previous: list[Step]
    first: Step | None = None
    lapses: int = 0


class VanishingGradient(CourseRule):
    name = "vanishing-gradient"
    summary = "the gradient dies away before it reaches the first layers"
    superseded_by = ("non-finite", "dead-units", "loss-divergence")
    explanation = f"""\
For {VANISHED_STEPS} steps, the gradients of the {MIN_LAYERS} or more weights farthest from the loss
were below {VANISHED:g} of the largest, though not 0. The gradient faded layer by layer, and
nothing but weight decay moved those weights. While the run goes on this is only a suspicion.

It stays quiet where the optimizer moves those layers all the same, as Adam can, for one parameter,
for a branch behind a small factor, and for a model that does better than a constant prediction.
Decay through time in a recurrent net is not judged.

Add skip connections or normalisation layers, avoid sigmoids between layers, and use an
initialisation that keeps the signal's size, such as `nn.init.kaiming_normal_`.
"""

    def judge(self, course: Course) -> None:
        streak = course.state = course.state or _Streak(course.latest)
        previous, streak.previous = streak.previous, course.latest
        path = [] if _is_learning(course) else self._path(course)
        vanished = _vanished(path)
        if vanished and _are_still(vanished, previous, course):
            streak.first, streak.lapses = streak.first or previous[0], 0
            if course.latest[0].track_step - streak.first.track_step >= VANISHED_STEPS:
                self._suspect(course, streak.first.step, path, vanished)
        elif streak.first:
            streak.lapses += 1
            if streak.lapses >= LAPSES:
                streak.first = None
                self.withdraw(course.key)

    def _path(self, course: Course) -> list[_Weight]:
        """From the parameter that is farthest from the loss to the nearest."""
        weights = {}
        for step in course.latest:
            columns = (step.params, step.grad_norms, step.delta_norms, step.weight_norms)
            for param, gradient, delta, norm in zip(*columns, strict=False):
                info = self.names.params.get(param)
                if info and gradient is not None and (size := math.prod(info.shape)):
                    rms = gradient / math.sqrt(size)
                    weights[param] = _Weight(param, rms, delta, norm, len(info.shape) > 1)
        return [weights[param] for param in reversed(self.reached(course)) if param in weights]

    def _suspect(
        self, course: Course, since: int, path: list[_Weight], vanished: list[_Weight]
    ) -> None:
        matrices = [weight for weight in path if weight.is_matrix]
        top = max(weight.gradient for weight in path)
        first, peak = vanished[0], max(matrices, key=lambda weight: weight.gradient)
        layers = matrices.index(peak) - matrices.index(first)
        shown = dict.fromkeys([first, matrices[matrices.index(first) + layers // 2], peak])
        sizes = ", ".join(f"{w.gradient:.1e} at {self.names.param(w.param)}" for w in shown)
        params = [weight.param for weight in vanished]
        loss_a_layer = (peak.gradient / first.gradient) ** (1 / max(layers, 1))
        self.suspect(
            course.key,
            since,
            f"The gradient dies away on its way to {self.listed(params)}, which do not learn.",
            place=course.place,
            params=params[:MAX_SUBJECTS],
            concerns=course.params,
            explains=Explained(course.params),
            evidence=[
                f"at step {course.latest[0].step}, its root mean square is {sizes}",
                f"over {layers} layers it shrinks {loss_a_layer:.2g}-fold each on average, to "
                f"{first.gradient / top:.0e} of the largest",
                f"since step {since}, nothing but weight decay has moved those weights",
                *self.large_inputs(course),
            ],
            remedy="Add or mend skip connections, add normalisation layers, or use an activation "
            "and an initialisation that keep the signal's size, such as ReLU with kaiming_normal_.",
        )


def _is_learning(course: Course) -> bool:
    points = last(RECENT_POINTS, course.points)
    if any(point.is_rough for point in points):
        return False
    ratios = filter(None, (ratio_of(points, name) for name in terms_in(points)))
    return any(ratio.value + ratio.error < LEARNING_RATIO for ratio in ratios)


def _vanished(path: list[_Weight]) -> list[_Weight]:
    """The first layers' weights, if the gradient fades by degrees on its way to them."""
    line = VANISHED * max((weight.gradient for weight in path), default=0.0)
    first = takewhile(lambda weight: weight.gradient < line, (w for w in path if w.is_matrix))
    vanished = [weight for weight in first if weight.gradient]
    if len(vanished) < MIN_LAYERS:
        return []
    heights = accumulate((weight.gradient for weight in path), max)
    is_sudden = any(high > max(MAX_DROP * low, line) for low, high in pairwise(heights))
    return [] if is_sudden else vanished


def _are_still(weights: list[_Weight], previous: list[Step], course: Course) -> bool:
    """Decay moves a weight straight towards 0, so its norm shrinks by as much as it moves."""
    steps = max(course.latest[0].track_step - previous[0].track_step, 1)
    before, at_first = (
        {p: norm for step in each for p, norm in zip(step.params, step.weight_norms, strict=False)}
        for each in (previous, course.first)
    )

    def is_still(weight: _Weight) -> bool:
        shrinking = max(before.get(weight.param, 0.0) - weight.norm, 0.0) / steps
        has_collapsed = weight.norm < COLLAPSED * at_first.get(weight.param, 0.0)
        return has_collapsed or weight.delta <= 2 * shrinking + STILL * weight.norm

    return sum(map(is_still, weights)) >= MIN_LAYERS
