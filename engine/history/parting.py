"""Whether a restarted run repeats the losses of the one before it."""

import math

from .model import History
from .points import Bucket
from .series import OLD_BUCKETS, RECENT_POINTS

RTOL = 1e-5  # a few float32 roundings: other data or other weights differ by far more
ATOL = 1e-8
_ALL_BUCKETS = OLD_BUCKETS + 2 * RECENT_POINTS


def agree(a: float | None, b: float | None, rtol: float = RTOL, atol: float = ATOL) -> bool:
    """Missing agrees with missing, and NaN with NaN."""
    if a is None or b is None:
        return a is b
    return math.isclose(a, b, rel_tol=rtol, abs_tol=atol) or (math.isnan(a) and math.isnan(b))


def losses_part(a: History, b: History) -> int | None:
    """The first step at which the losses are seen to differ, among the steps that both have."""
    steps = []
    for key in set(a.series("loss")) & set(b.series("loss")):
        ours, theirs = a.buckets(key, _ALL_BUCKETS), b.buckets(key, _ALL_BUCKETS)
        while ours and theirs:
            wide, narrow = sorted((ours[-1], theirs[-1]), key=lambda x: x.first - x.last)
            if wide.first <= narrow.first and narrow.last <= wide.last and not _fits(narrow, wide):
                steps.append(narrow.first)
            first = max(wide.first, narrow.first)
            for buckets in (ours, theirs):
                if buckets[-1].first == first:
                    buckets.pop()
    return min(steps, default=None)


def _fits(narrow: Bucket, wide: Bucket) -> bool:
    if narrow[:2] == wide[:2]:
        same_marks = bool(narrow.non_finite) == bool(wide.non_finite)
        return same_marks and agree(narrow.low, wide.low) and agree(narrow.high, wide.high)
    if narrow.non_finite and not wide.non_finite:
        return False
    if narrow.low is None or narrow.high is None:
        return True
    if wide.low is None or wide.high is None:
        return False
    return agree(min(narrow.low, wide.low), wide.low) and agree(
        max(narrow.high, wide.high), wide.high
    )
