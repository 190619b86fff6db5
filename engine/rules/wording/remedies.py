"""What to try about a NaN or Inf. The op says how it arose, and its inputs say why."""

import math
import re

from ...records.autograd import NonFinite, TensorSummary

# A value this large in a finite input means that the run was diverging already.
DIVERGED = 1e15

_HALF_OVERFLOW = (
    "float16 ends at 65504. Use bfloat16, or run this op in float32 with autocast switched off."
)
_DIVERGING = (
    "The values had grown huge before they overflowed. Lower the learning rate, scale the inputs "
    "and targets, or clip the gradients."
)
_LEFT_OUT = (
    "Leaving a value out afterwards does not stop its gradient: 0 * NaN is NaN. Mask or clamp the "
    "input before this op."
)
_EMPTY_MASK = (
    "A row has every position masked. Drop empty samples, keep one position of each row unmasked, "
    "or mask with torch.finfo(dtype).min in place of -inf."
)
_BLOWN_UP = (
    "The updates have blown the weights up, and a wider dtype or a clamp would only put this off. "
    "Lower the learning rate, or warm up for longer."
)
# A guard would make the loss finite, and leave the run training on nothing.
_NO_LABELS = (
    "Every label of this batch is ignored. Find out why: truncation may have cut the answers off, "
    "or the mask may cover too much. Skip such batches only if they are meant to occur."
)
_NOTHING_COUNTED = (
    "This is a mean of nothing, 0/0, as when every label is ignored or a mask selects nothing. "
    "Find out why it is empty, and leave such samples out only if they are meant to occur."
)
_ZERO_DIVISOR = (
    "The divisor is zero. If it is a norm or a spread, add an eps that its dtype can hold. If it "
    "is a count, find out why nothing was counted."
)
_NEGATIVE_LOG = (
    "The input is negative, which adding an eps does not mend. Find out why, or make it positive "
    "by design, with softplus or exp."
)

# The first entry whose ops hold the op's name is used.
_FORWARD = (
    ("sqrt rsqrt", "Keep the input positive: clamp_min(eps) or softplus before the root."),
    (
        "log log2 log10 log1p xlogy kl_div logit",
        "Keep the input above zero with clamp_min(eps), or stay in log space: log_softmax, "
        "logsigmoid, binary_cross_entropy_with_logits.",
    ),
    ("div reciprocal addcdiv remainder fmod", _ZERO_DIVISOR),
    (
        "exp exp2 expm1 sinh cosh",
        "Clamp the input, subtract its maximum first, or use softplus or logsumexp.",
    ),
    ("pow", "A fractional or negative power needs a positive base: use clamp_min(eps) on it."),
    ("acos asin atanh erfinv", "Clamp the input to [-1 + eps, 1 - eps]."),
    ("mul", "0 * inf is NaN. Use masked_fill or where, in place of multiplying by a mask."),
    ("acosh", "Clamp the input to 1 + eps or more."),
    (
        "std var stdmean varmean",
        "The unbiased spread of one value is 0/0. Drop batches of one, or pass correction=0.",
    ),
    ("mean median", _NOTHING_COUNTED),
    ("nll_loss nll_loss2d nll_loss_forward nll_loss2d_forward", _NO_LABELS),
    ("softmax log_softmax masked_softmax logsumexp", _EMPTY_MASK),
    (
        "ctc_loss cudnn_ctc_loss",
        "A target is too long for its input. Drop such samples, or pass zero_infinity=True.",
    ),
    (
        "native_layer_norm native_batch_norm native_group_norm weight_norm_interface "
        "cudnn_batch_norm miopen_batch_norm fused_rms_norm",
        "Give the layer a positive eps that its dtype can hold, and check its running statistics.",
    ),
    ("lgamma digamma", "Keep the input positive, for example with softplus(x) + eps."),
    (
        "linalg_slogdet linalg_det linalg_inv_ex linalg_solve_ex linalg_cholesky_ex",
        "The matrix is singular or not positive definite. Add a small multiple of the identity.",
    ),
)
# An Inf from one of these is a plain overflow: their entries above are about a NaN.
_GROW_LARGE = ("mul", "mean", "std", "var", "nllloss", "nlllossforward")
_BACKWARD = (
    ("sqrt rsqrt", "The slope of a root is infinite at 0. Take the root of x + eps."),
    ("pow", "A power below 1 has an infinite slope at 0. Add eps to the base."),
    ("acos asin atanh", "The slope is infinite at -1 and 1. Clamp to [-1 + eps, 1 - eps]."),
    (
        "norm linalg_vector_norm std dist cdist pdist hypot atan2 angle",
        "The slope is undefined at 0. Add eps, as in (x.square().sum() + eps).sqrt().",
    ),
    (
        "linalg_svd linalg_eigh linalg_eig",
        "The gradient divides by the gaps between singular values or eigenvalues, and two are "
        "equal. Add a little noise, or use svdvals or eigvalsh if the vectors are not needed.",
    ),
)
_BY_CULPRIT = {
    "data": "Find these samples in the data set, then drop or impute them, or guard the "
    "preprocessing that made them.",
    "weight": "Initialise it: torch.empty and torch.Tensor(...) hold whatever was in memory. If it "
    "was loaded, check the checkpoint.",
    "scale": "Skip such a step and lower the scale. With GradScaler, call scaler.step(optimizer) "
    "and scaler.update() in place of optimizer.step().",
    "state": "The gradient's square does not fit the state's dtype, or a loaded state was bad. "
    "Clip the gradients, and keep weights and state in float32.",
}


def remedy(cause: NonFinite, blown_up: bool = False) -> str:
    """`blown_up`: the updates so far have made the weights many times larger."""
    if blown_up and may_be_overflow(cause):
        return _BLOWN_UP
    if cause.certainty == "unknown":
        return "Check the values that go into this line, for example with torch.isfinite."
    if cause.culprit in _BY_CULPRIT:
        return _BY_CULPRIT[cause.culprit]
    is_half = cause.output is not None and cause.output.dtype == "float16"
    if cause.culprit == "update":
        if is_half and any("eps=" in note for note in cause.notes):
            return (
                "In float16, eps=1e-8 and small squared gradients round to zero. Keep the weights "
                "in float32 and use autocast, or raise eps to 1e-4."
            )
        return "Check the learning rate, eps and the other settings of this update."
    op = _stem(cause.op or "")
    if cause.culprit == "mask":
        if "softmax" in op or "nll" in op:
            return _listed(_FORWARD, op) or _EMPTY_MASK
        return (
            "Use torch.finfo(dtype).min in place of -inf, or zero the masked values before this op."
        )
    if cause.phase == "backward":
        if any(s.nans or s.positive_infs or s.negative_infs for s in cause.inputs):
            return _LEFT_OUT
        if found := _listed(_BACKWARD, op):
            return found
    if any(max(abs(s.low or 0), abs(s.high or 0)) > DIVERGED for s in cause.inputs):
        return _DIVERGING
    if op == "div" and _is_empty_mean(cause):
        return _NOTHING_COUNTED
    if op in ("log", "log2", "log10") and cause.inputs and cause.inputs[0].negatives:
        return _NEGATIVE_LOG
    overflowed = cause.output is not None and not cause.output.nans
    if (found := _listed(_FORWARD, op)) and not (overflowed and op in _GROW_LARGE):
        return f"{found} {_HALF_OVERFLOW}" if is_half and overflowed else found
    if is_half:
        return _HALF_OVERFLOW
    return _DIVERGING if overflowed else "Check that the inputs are within this op's domain."


def may_be_overflow(cause: NonFinite) -> bool:
    """Smaller weights could have prevented it, as they could not a zero divisor or bad data."""
    if cause.phase == "input" or cause.culprit not in ("op", "block", "update", "state"):
        return False
    op = _stem(cause.op or "")
    if cause.certainty == "unknown" or op.startswith(("exp", "sinh", "cosh")):
        return True
    if op in (*_GROW_LARGE, "pow") and cause.phase == "forward":
        return cause.output is not None and not cause.output.nans
    return not (_listed(_FORWARD, op) or _listed(_BACKWARD, op))


def _is_empty_mean(division: NonFinite) -> bool:
    """A sum of 0 over a count of 0. A spread of 0, in contrast, divides many values at once."""
    if division.output is None or not division.output.nans or division.phase != "forward":
        return False
    if math.prod(division.output.shape) == 1:
        return True
    return any(s.name == "other" and _could_be_counts(s) for s in division.inputs)


def _could_be_counts(divisor: TensorSummary) -> bool:
    return divisor.low == 0 and (divisor.high or 0) > 0 and (divisor.high or 0) % 1 == 0


def _stem(op: str) -> str:
    """`LinalgSvdBackward0` and `linalg_svd` both give `linalgsvd`."""
    return re.sub(r"backward\d*$", "", op.lower().split(" or ")[0].replace("_", ""))


def _listed(table: tuple[tuple[str, str], ...], stem: str) -> str | None:
    return next((text for ops, text in table if stem in ops.replace("_", "").split()), None)
