"""Tells from norms alone whether a step was given one backward's gradients, or a mix of several.

Clipping, unscaling and averaging scale all tensors alike. Adding another backward's gradients
changes each tensor's norm by a factor of its own.
"""

import math
import statistics
from collections.abc import Sequence

from ...training.events import BackwardFacts, StepFacts
from ...training.parameters import Param

ByParam = dict[Param, float]

# How unevenly rescaling can change norms, through rounding.
ROUNDING, HALF_ROUNDING = 1e-4, 5e-3
CLEARLY = 10  # times the rounding: microbatches that differ by less cannot be told apart
SAME_NORM = 1e-5  # of a tensor that has only been copied
# A microbatch with a smaller share of the kept one's norm could hide in a correct sum.
MIN_SHARE = 0.1
MIN_ELEMENTS = 16  # the norms of fewer can agree by chance, as under an L1 loss


def norms_of(facts: BackwardFacts | StepFacts) -> ByParam:
    params = facts.params if isinstance(facts, BackwardFacts) else facts.active_params
    return {param: norm for param, norm in zip(params, facts.grad_norms, strict=True) if norm}


def rounding(norms: ByParam) -> float:
    infos = (each.info for param in norms for each in (param, param.master_of) if each)
    return HALF_ROUNDING if any(info and "16" in info.dtype for info in infos) else ROUNDING


def unevenness(given: ByParam, kept: ByParam) -> float:
    """0 if one is a multiple of the other."""
    ratios = [norm / kept[param] for param, norm in given.items() if param in kept]
    return max(ratios) / min(ratios) - 1 if ratios else 0.0


def is_multiple(given: ByParam, kept: ByParam, others: Sequence[ByParam]) -> bool:
    """Of `kept`, and a sum with the `others` would not have been."""
    limit = rounding(kept)
    if len(given.keys() & kept.keys()) < 2 or unevenness(given, kept) > limit:
        return False
    share = statistics.median(math.hypot(*other.values()) for other in others)
    difference = statistics.median(unevenness(other, kept) for other in others)
    return share >= MIN_SHARE * math.hypot(*kept.values()) and difference > CLEARLY * limit


def copied(given: ByParam, kept: ByParam, others: Sequence[ByParam]) -> list[Param]:
    """Those whose gradient is just the kept one, or that over the number of microbatches."""
    found = []
    for param, norm in given.items():
        own = kept.get(param, 0.0)
        if not any(abs(norm * n - own) <= SAME_NORM * own for n in (1, len(others) + 1)):
            continue
        shares = [other.get(param, 0.0) / own for other in others]
        differ = statistics.median(abs(share - 1) for share in shares) > CLEARLY * ROUNDING
        is_large = param.info is not None and math.prod(param.info.shape) >= MIN_ELEMENTS
        if differ and is_large and statistics.median(shares) >= MIN_SHARE:
            found.append(param)
    return found
