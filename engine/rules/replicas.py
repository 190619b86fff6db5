"""What one step shows of the parameters on one rank, and how it compares with another rank's."""

import math
from dataclasses import dataclass, field

from ..bounded import BoundedDict
from ..records.evidence import RewrittenGradients, RewrittenWeights
from ..records.loop import Step
from ..records.names import MAX_TRACKS, Names

# Equal tensors give equal norms but for the order of summation, which may differ by machine.
TOLERANCES = {"weight": 2e-5, "update": 1e-3, "gradient": 1e-3}
ROUNDING = 1e-6  # of a norm

Ranks = tuple[int, ...]  # those that hold replicas; empty if nothing declares any


@dataclass(slots=True)
class Reading:
    """Parameters go by name, since their ids are each rank's own."""

    record: Step
    norms: dict[str, tuple[float, float, float]] = field(default_factory=dict)  # as in TOLERANCES
    ids: dict[str, int] = field(default_factory=dict)
    last_norms: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    # If they were rewritten since the last step: weight norms before and after that.
    rewritten: dict[str, tuple[float, float]] = field(default_factory=dict)
    # If they were rewritten between this step's microbatches: the record, and its norms.
    held: tuple[RewrittenGradients, dict[str, float]] | None = None

    def between_steps(self, name: str) -> tuple[float, float] | None:
        """The weight's norm as the last step left it, and as this one found it."""
        if name in self.rewritten or name not in self.last_norms:
            return self.rewritten.get(name)
        return self.last_norms[name][0], self.last_norms[name][0]


class RankReader:
    """Turns one rank's records into readings."""

    def __init__(self) -> None:
        self.names = Names()
        self._weights: dict[int, RewrittenWeights] = {}  # by track, until its step
        self._gradients: RewrittenGradients | None = None
        self._last: BoundedDict[int, dict[Ranks, Reading]] = BoundedDict(MAX_TRACKS)  # by track

    def note(self, record: RewrittenWeights | RewrittenGradients) -> None:
        if isinstance(record, RewrittenWeights):
            self._weights[record.track] = record
        else:
            self._gradients = record

    def read(self, step: Step) -> dict[Ranks, Reading]:
        readings, name = _readings(step, self.names), self.names.param
        weights, gradients = self._weights.pop(step.track, None), self._gradients
        last, self._last[step.track] = self._last.get(step.track, {}), readings
        for ranks, reading in readings.items():
            reading.last_norms = last[ranks].norms if ranks in last else {}
            if weights:
                columns = zip(weights.params, weights.left, weights.found, strict=True)
                reading.rewritten = {name(p): (a or 0.0, b or 0.0) for p, a, b in columns}
            if gradients and gradients.step == step.step:
                held = zip(gradients.params, gradients.norms, strict=True)
                reading.held = gradients, {name(p): n for p, n in held if name(p) in reading.norms}
        return readings


def _readings(record: Step, names: Names) -> dict[Ranks, Reading]:
    readings: dict[Ranks, Reading] = {}
    columns = zip(record.params, record.weight_norms, record.delta_norms, record.grad_norms)  # noqa: B905
    for param, weight, delta, gradient in columns:
        info = names.params.get(param)
        if info and len(info.replica_ranks) != 1 and (info.replica_ranks or not info.shard_ranks):
            ranks, name = tuple(info.replica_ranks), names.param(param)
            reading = readings.get(ranks) or readings.setdefault(ranks, Reading(record))
            reading.norms[name], reading.ids[name] = (weight, delta, gradient or 0.0), param
    track = names.tracks.get(record.track)
    if not record.params and track and record.weight_norm and record.delta_norm is not None:
        # A recording has thinned the columns away, and kept the totals.
        infos = (names.params.get(param) for group in track.groups for param in group.params)
        groups = {tuple(info.replica_ranks) for info in infos if info}
        if len(groups) == 1 and len(ranks := groups.pop()) > 1:
            totals = (record.weight_norm, record.delta_norm, record.grad_norm or 0.0)
            readings[ranks] = Reading(record, {f"the weights of {track.name}": totals})
    return readings


class Pair:
    """The same step on two ranks, the lower first."""

    def __init__(self, *readings: Reading) -> None:
        self.a, self.b = a, b = sorted(readings, key=lambda reading: reading.record.rank)
        self.step = min(a.record.step, b.record.step)
        self.shared = {
            name: (own, b.norms[name]) for name, own in a.norms.items() if name in b.norms
        }
        self.differing = {name: pair for name, pair in self.shared.items() if _differ(*pair)}

    @property
    def scales(self) -> tuple[float, float] | None:
        """The two loss scales, if they differ."""
        a, b = self.a.record.loss_scale, self.b.record.loss_scale
        return (a, b) if a and b and a != b else None

    def gradient_ratio(self) -> float | None:
        """The one factor between the two ranks' gradients, if they are otherwise the same."""
        norms = [(a[2], b[2]) for a, b in self.shared.values() if a[2] or b[2]]
        if not all(a and b for a, b in norms):
            return None
        ratios = [a / b for a, b in norms] or [1.0]
        if not is_same_gradient(min(ratios), max(ratios)):
            return None
        return ratios[0] if len(ratios) > 1 or is_same_gradient(ratios[0], 1.0) else None

    def came_together(self) -> bool:
        """The last step left their weights apart, and this one found them equal."""
        names = self.a.rewritten.keys() | self.b.rewritten.keys()
        sides = [(self.a.between_steps(name), self.b.between_steps(name)) for name in names]
        gaps = [(_gap(a[0], b[0]), _gap(a[1], b[1])) for a, b in sides if a and b]
        left, found = (max((gap[when] for gap in gaps), default=0.0) for when in (0, 1))
        return found <= ROUNDING and found < left / 10

    def averaged_early(self) -> RewrittenGradients | None:
        """Their gradients were made equal before a microbatch, and the step got unequal ones."""
        if not (self.a.held and self.b.held) or self.gradient_ratio():
            return None
        (record, own), (_, other) = self.a.held, self.b.held
        shared = own.keys() & other.keys()
        # Clipping alone can give a single tensor the same norm on every rank.
        is_equal = all(_gap(own[name], other[name]) <= 10 * ROUNDING for name in shared)
        return record if len(shared) > 1 and is_equal and not self._was_clipped(own) else None

    @staticmethod
    def _was_clipped(norms: dict[str, float]) -> bool:
        """One by one, to the same limit."""
        return _gap(min(norms.values()), max(norms.values())) <= TOLERANCES["gradient"]


def is_same_gradient(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=TOLERANCES["gradient"])


def _gap(a: float, b: float) -> float:
    return abs(a - b) / (max(a, b) or 1.0)


def _differ(left: tuple[float, ...], right: tuple[float, ...]) -> bool:
    """Adam's first update has the same norm for any gradient, and a small rate barely moves the
    weight's. So where the gradients differ, any difference at all counts."""
    if left[:2] == right[:2] or not all(map(math.isfinite, left + right)):
        return False
    pairs = zip(left, right, TOLERANCES.values(), strict=True)
    return any(not math.isclose(x, y, rel_tol=tolerance) for x, y, tolerance in pairs)
