"""Lists what differs between the same step of two runs, in the order in which it was computed."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from ...records.loop import ManualUpdate, Step
from .moments import LOOSE, Columns, Moment, Update
from .results import is_result, is_timing

RTOL = 1e-5  # a few float32 roundings: other data or other weights differ by far more
ATOL = 1e-8
PATTERN_ATOL = 2e-3  # patterns are rounded, and about 1 in size
# A gradient that should be zero, as a bias's before a norm, is all rounding. So a difference in a
# parameter's gradient is also weighed against this share of the whole gradient.
GRADIENT_SHARE = 0.01


class Stage(IntEnum):
    START = 0
    LOSS = 1
    GRADIENT = 2
    UPDATE = 3
    RESULT = 4  # an evaluation's loss, or a logged value


class Difference(NamedTuple):
    quantity: str
    a: Any  # a number, a text, or None if that run lacks it
    b: Any
    stage: Stage = Stage.RESULT
    turn: int = 0  # of its update, among those of the step
    parameter: str | None = None
    scale: float = 0.0  # the least size that it is weighed against

    @property
    def relative(self) -> float:
        if self.a is None or self.b is None or not math.isfinite(self.a - self.b):
            return math.inf
        return abs(self.a - self.b) / max(abs(self.a), abs(self.b))

    def gap(self, atol: float) -> float:
        """As `relative`, but small for what is too little to matter."""
        if (relative := self.relative) == math.inf:
            return relative
        apart = abs(self.a - self.b)
        # A learning rate is a setting, and may well be below any sensible `atol`.
        if apart <= atol and self.quantity != "lr":
            return 0.0
        return min(relative, apart / self.scale) if self.scale > 0 else relative

    def exceeds(self, rtol: float, atol: float) -> bool:
        relative = self._replace(scale=0.0).gap(atol) if self.quantity != "pattern" else self.gap(0)
        return relative > rtol or relative == math.inf


def differ(a: Any, b: Any) -> bool:
    """Missing is the same as missing, and NaN as NaN."""
    return a != b and (a == a or b == b)


def paired(a: Sequence[str], b: Sequence[str]) -> list[tuple[int | None, int | None]]:
    """Lines up two lists by name, or by position if they look like one model under other names."""
    if a == b or (len(a) == len(b) and set(a) != set(b)):
        return [(at, at) for at in range(len(a))]
    ours, theirs = _numbered(a), _numbered(b)
    return [(ours.get(key), theirs.get(key)) for key in ours | theirs]


def _numbered(names: Sequence[str]) -> dict[tuple[str, int], int]:
    """Tells apart those that share a name."""
    seen: Counter[str] = Counter()
    places = {}
    for at, name in enumerate(names):
        seen[name] += 1
        places[name, seen[name]] = at
    return places


def paired_updates(a: Moment, b: Moment) -> list[tuple[Update | None, Update | None]]:
    """By track, but an update by hand stands for the other run's only optimizer."""
    ours, theirs = a.updates, b.updates
    if len(ours) == len(theirs) == 1 and (LOOSE in ours or LOOSE in theirs):
        return list(zip(ours.values(), theirs.values(), strict=True))
    return [(ours.get(track), theirs.get(track)) for track in ours | theirs]


def pattern_difference(a: float | None, b: float | None) -> Difference | None:
    if a is None or b is None or not abs(a - b) > PATTERN_ATOL:
        return None
    return Difference("pattern", a, b, Stage.START, scale=1.0)


def in_starts(a: Moment, b: Moment, trained_only: bool) -> Iterator[Difference]:
    """Of the weights that both runs have in one shape. Shards compare only with their like."""
    for i, j in paired([start.model for start in a.starts], [start.model for start in b.starts]):
        if i is None or j is None:
            continue
        ours, theirs = a.starts[i].weights, b.starts[j].weights
        model = f"{a.starts[i].model}." if len(a.starts) > 1 and a.starts[i].model else ""
        for m, n in paired([weight.name for weight in ours], [weight.name for weight in theirs]):
            if m is None or n is None:
                continue
            x, y = ours[m], theirs[n]
            if x.shape == y.shape and (not trained_only or (x.is_trained and y.is_trained)):
                if differ(x.norm, y.norm):
                    yield Difference("norm", x.norm, y.norm, Stage.START, 0, model + x.name)
                if found := pattern_difference(x.pattern, y.pattern):
                    yield found._replace(parameter=model + x.name)


def in_losses(a: Update, b: Update, turn: int) -> Iterator[Difference]:
    if differ(a.loss, b.loss):
        yield Difference("loss", a.loss, b.loss, Stage.LOSS, turn)


def in_update(a: Update, b: Update, turn: int) -> Iterator[Difference]:
    yield from in_losses(a, b, turn)
    x, y = _given_gradients(a), _given_gradients(b)
    if x and y:
        yield from in_columns(x, y, "grad_norm", turn)
    if a.written and b.written:
        first, second = a.written.record, b.written.record
        if isinstance(first, Step) and isinstance(second, Step) and first.lrs != second.lrs:
            rates = zip(first.lrs, second.lrs, strict=False)
            if len(first.lrs) == len(second.lrs):
                yield from (Difference("lr", *r, Stage.UPDATE, turn) for r in rates if differ(*r))
        yield from in_columns(a.written, b.written, "delta_norm", turn)
        yield from in_columns(a.written, b.written, "weight_norm", turn)


def _given_gradients(update: Update) -> Columns | None:
    """None for a skipped step, whose gradients have overflowed by design."""
    if update.kind == Step.TAG:
        return update.written
    return update.backward if update.name is None or update.kind == ManualUpdate.TAG else None


def in_columns(a: Columns, b: Columns, quantity: str, turn: int) -> Iterator[Difference]:
    """The total, and then each parameter's value unless one of the runs has thinned them."""
    stage = Stage.GRADIENT if quantity == "grad_norm" else Stage.UPDATE
    x, y = getattr(a.record, quantity, None), getattr(b.record, quantity, None)
    if differ(x, y) and hasattr(a.record, quantity) and hasattr(b.record, quantity):
        yield Difference(quantity, x, y, stage, turn)
    ours, theirs = getattr(a.record, f"{quantity}s"), getattr(b.record, f"{quantity}s")
    if not (a.names and b.names) or (ours == theirs and a.names == b.names):
        return
    scale = GRADIENT_SHARE * x if stage is Stage.GRADIENT and x and math.isfinite(x) else 0.0
    for i, j in paired(a.names, b.names):
        x = ours[i] if i is not None and i < len(ours) else None
        y = theirs[j] if j is not None and j < len(theirs) else None
        if differ(x, y):
            name = b.names[j or 0] if i is None else a.names[i]
            yield Difference(quantity, x, y, stage, turn, name, scale)


def in_results(a: Moment, b: Moment) -> Iterator[tuple[Difference, bool]]:
    """The values that both runs have here, be they equal or not, and whether each is a result."""
    for name, loss in a.evaluations.items():
        if name in b.evaluations:
            quantity = f"eval_loss:{name}" if name else "eval_loss"
            yield Difference(quantity, loss, b.evaluations[name]), True
    for name, value in a.logged.items():
        if name in b.logged and not is_timing(name):
            is_split_alike = a.backwards == b.backwards
            yield Difference(name, value, b.logged[name]), is_result(name, is_split_alike)
