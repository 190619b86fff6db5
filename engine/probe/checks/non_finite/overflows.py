"""Tells the overflow of a loss scale from a NaN that any scale would have met."""

import math
from dataclasses import replace

from ....records.autograd import NonFinite
from ...tensors.norms import total
from ...training.events import BackwardFacts
from .gradient_watch import Visit
from .passes import PassWatch
from .steps import bad_positions

FAR_FROM_OVERFLOW = 1e20  # a gradient norm, in float32


def is_put_down_to_scale(backward: BackwardFacts, watch: PassWatch) -> bool:
    """For a pass with bad gradients: they are no fault, unless an optimizer is given them."""
    if backward.scale is None or backward.by_grad_scaler:
        return backward.by_grad_scaler
    if not backward.tracks and backward.scale <= 1:  # no skipped step would show the collapse
        return False
    return not any(map(_is_singular, watch.spoilers()))


def is_bad_but_taken_away(backward: BackwardFacts, watch: PassWatch) -> bool:
    """ZeRO empties each `.grad` during the pass, so only the hooks have seen the gradients."""
    return bool(backward.params and backward.params[0].flat and watch.spoilers())


def applied_within(backward: BackwardFacts, watch: PassWatch) -> list[int]:
    """The positions of the bad gradients that optimizers have used up during the pass."""
    bad = {
        step.active_params[at]
        for _, step in watch.steps
        if not math.isfinite(step.grad_norm or 0.0)
        for at in bad_positions(step.grad_norms)
    }
    return [at for at, param in enumerate(backward.params) if param in bad] if bad else []


def _is_singular(visit: Visit) -> bool:
    given = total(visit.norms[: visit.incoming]) or 0.0
    return not (visit.is_half or visit.is_opaque) and given < FAR_FROM_OVERFLOW


def noted(cause: NonFinite, backward: BackwardFacts) -> NonFinite:
    note = f"the loss was multiplied by {backward.scale:g}, and the step was not skipped"
    return replace(cause, notes=[*cause.notes, note])
