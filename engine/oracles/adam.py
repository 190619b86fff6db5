"""Adam and Adamax (Kingma and Ba, 2015), AMSGrad (Reddi et al., 2018), AdamW (Loshchilov and
Hutter, 2019), NAdam (Dozat, 2016) and RAdam (Liu et al., 2020)."""

from dataclasses import replace
from typing import Any

from .base import (
    WEIGHT,
    Form,
    Inputs,
    Oracle,
    Outputs,
    Written,
    bias_correction,
    scaled_ratio,
    with_decay,
)
from .lines import Vocabulary
from .rounding import Rounded, lift

RADAM_LEAST_LENGTH = 5  # PyTorch's; below it the variance of the step size is not yet finite
RADAM_WARM_FACTOR = 0.5  # it approaches 1 for ever, and is past half after some 500 steps
NADAM_SCHEDULE_BASE = 0.96


def _moments(step: Inputs, grad: Rounded) -> Outputs:
    beta1, beta2 = step["betas"]
    return {
        "exp_avg": step.average(step.moment("exp_avg"), grad, beta1),
        "exp_avg_sq": step.average(step.moment("exp_avg_sq"), grad * grad, beta2),
        "step": step.stored_count,
    }


def _corrected_root(step: Inputs, square: Rounded) -> Rounded:
    correction = step.correction(step["betas"][1], Form.SECOND_UNCORRECTED)
    if Form.EPS_BEFORE_CORRECTION in step.forms:
        return step.root(square) / correction**0.5
    return step.root(square / correction)


def _step_size(step: Inputs) -> Rounded:
    return step["lr"] / step.correction(step["betas"][0], Form.FIRST_UNCORRECTED)


def adam(step: Inputs) -> Outputs:
    weight, grad = step.decayed()
    stored = _moments(step, grad)
    square = stored["exp_avg_sq"]
    if step.settings.get("amsgrad"):
        square = stored["max_exp_avg_sq"] = step.moment("max_exp_avg_sq").maximum(square)
    update = scaled_ratio(_step_size(step), stored["exp_avg"], _corrected_root(step, square))
    return {WEIGHT: weight - update, **stored}


def _adam_spellings(step: Inputs) -> list[tuple[str, ...]]:
    """As in PyTorch, in the paper's algorithm, and in the paper's remark on efficiency."""
    start = [
        "t = t_old + 1",
        "m = beta1 * m_old + (1 - beta1) * g",
        "v = beta2 * v_old + (1 - beta2) * (g * g)",
        "correction1 = 1 - beta1 ** t",
        "correction2 = 1 - beta2 ** t",
    ]
    v = "v_max" if step.settings.get("amsgrad") else "v"
    if v == "v_max":
        start.append("v_max = max(v_max_old, v)")
    endings = (
        (f"denom = sqrt({v}) / sqrt(correction2) + eps", "size = lr / correction1"),
        (f"denom = sqrt({v} / correction2) + eps", "m_hat = m / correction1"),
        (f"denom = sqrt({v}) + eps", "size = lr * sqrt(correction2) / correction1"),
    )
    updates = ("size * (m / denom)", "lr * (m_hat / denom)", "size * (m / denom)")
    return [
        with_decay(step, *start, *ending, f"update = {update}")
        for ending, update in zip(endings, updates, strict=True)
    ]


_WRITTEN_ADAM = Written(
    _adam_spellings,
    lambda step: {"beta1": step["betas"][0], "beta2": step["betas"][1], "eps": step["eps"]},
    Vocabulary(
        stored=(("t", "step"), ("m", "exp_avg"), ("v", "exp_avg_sq"), ("v_max", "max_exp_avg_sq")),
        mistaken=(
            *(("beta1", "beta2"), ("beta1", "1 - beta1")),
            *(("beta2", "beta1"), ("beta2", "1 - beta2")),
            *(("t", "t + 1"), ("t", "max(t - 1, 1)")),
            *(("correction1", "correction2"), ("correction2", "correction1")),
            *(("m", "m_old"), ("m", "g"), ("m", "v"), ("m_old", "v_old"), ("m_hat", "g")),
            *(("v", "v_old"), ("v", "g * g"), ("v", "abs(m)"), ("v_old", "m_old"), ("v_max", "v")),
            *(("g", "grad"), ("g", "sqrt(abs(g))")),
        ),
        meant=(
            "update = size * m",  # RAdam's first steps
            "update = lr * m_hat",
            "denom = sqrt(v) / sqrt(correction2)",  # eps as a floor, or under atan2
            "denom = sqrt(v / correction2)",
            "denom = sqrt(v)",
            "update = lr * (m_hat / sqrt(denom))",  # Padam
            "v = beta2 * v_old + (1 - beta2) * (grad * grad)",  # decay in the first moment alone
        ),
    ),
)


def sparse_adam(step: Inputs) -> Outputs:
    """Adam on the rows that the gradient names. The others keep their weights and moments."""
    outputs = adam(replace(step, forms=step.forms | {Form.EPS_BEFORE_CORRECTION}))
    if step.terms is not None:
        for key in (WEIGHT, "exp_avg", "exp_avg_sq"):
            old = step.weight if key == WEIGHT else step.moment(key)
            outputs[key] = outputs[key].where(Rounded(step.terms), old)
    return outputs


def adamax(step: Inputs) -> Outputs:
    weight, grad = step.decayed()
    beta1, beta2 = step["betas"]
    mean = step.average(step.moment("exp_avg"), grad, beta1)
    peak = (beta2 * step.moment("exp_inf")).maximum(abs(grad) + step["eps"])
    return {
        WEIGHT: weight - scaled_ratio(_step_size(step), mean, peak),
        "exp_avg": mean,
        "exp_inf": peak,
        "step": step.stored_count,
    }


def nadam(step: Inputs) -> Outputs:
    weight, grad = step.decayed()
    stored = _moments(step, grad)
    now, ahead = (
        step["betas"][0] * (1 - 0.5 * NADAM_SCHEDULE_BASE ** (count * step["momentum_decay"]))
        for count in (step.count, step.count + 1)
    )
    product = lift(step.state.get("mu_product", 1.0)) * now
    root = _corrected_root(step, stored["exp_avg_sq"])
    weight = weight - scaled_ratio(step["lr"] * (1 - lift(now)) / (1 - product), grad, root)
    size = step["lr"] * ahead / (1 - product * ahead)
    weight = weight - scaled_ratio(size, stored["exp_avg"], root)
    return {WEIGHT: weight, "mu_product": float(product.value), **stored}


def average_length(beta2: float, count: float) -> float:
    """RAdam's rho: the length of the simple moving average that the second moment resembles."""
    return 2 / (1 - beta2) - 1 - 2 * count * beta2**count / (1 - beta2**count)


def rectification(beta2: float, length: Any) -> Any:
    limit = 2 / (1 - beta2) - 1
    return ((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)) ** 0.5


def radam(step: Inputs) -> Outputs:
    weight, grad = step.decayed()
    stored = _moments(step, grad)
    beta2 = step["betas"][1]
    length = lift(average_length(beta2, step.count))
    if Form.FLOAT32_SCALARS in step.forms:  # a difference of two large terms, so it loses digits
        correction = bias_correction(beta2, step.count)
        length = length.widened((2 * step.count * (1 - correction) / correction).error)
    if length.value <= RADAM_LEAST_LENGTH:
        update = stored["exp_avg"] * _step_size(step)
    else:
        size = _step_size(step) * step.correction(beta2, Form.SECOND_UNCORRECTED) ** 0.5
        size = size * rectification(beta2, length)
        update = scaled_ratio(size, stored["exp_avg"], step.root(stored["exp_avg_sq"]))
    unsure = abs(length.value - RADAM_LEAST_LENGTH) < length.error
    return {WEIGHT: (weight - update).unknown_where(unsure), **stored}


def radam_is_warming_up(beta2: float, count: float) -> bool:
    length = average_length(beta2, count)
    return length <= RADAM_LEAST_LENGTH or rectification(beta2, length) < RADAM_WARM_FACTOR


_REQUIRED = ("lr", "betas", "eps")
_DECAY = {"weight_decay": 0.0, "maximize": False, "decoupled_weight_decay": False}
_MOMENTS = ("exp_avg", "exp_avg_sq", "step")
_ADAM = Oracle(
    "Adam",
    adam,
    ("torch.optim.adam.Adam",),
    required=_REQUIRED,
    optional={**_DECAY, "amsgrad": False},
    state=(*_MOMENTS, "max_exp_avg_sq"),
    variants=(Form.EPS_BEFORE_CORRECTION, Form.COUNT_FROM_ONE, Form.DECOUPLED_DECAY),
    settled=True,
    written=_WRITTEN_ADAM,
)

ORACLES = (
    _ADAM,
    replace(
        _ADAM,
        name="AdamW",
        installed=("torch.optim.adamw.AdamW",),
        optional={**_ADAM.optional, "decoupled_weight_decay": True},
        variants=(Form.EPS_BEFORE_CORRECTION, Form.COUNT_FROM_ONE),
    ),
    Oracle(
        "SparseAdam",
        sparse_adam,
        ("torch.optim.sparse_adam.SparseAdam",),
        required=_REQUIRED,
        optional={"maximize": False},
        state=_MOMENTS,
    ),
    Oracle(
        "Adamax",
        adamax,
        ("torch.optim.adamax.Adamax",),
        required=_REQUIRED,
        optional={"weight_decay": 0.0, "maximize": False},
        state=("exp_avg", "exp_inf", "step"),
    ),
    Oracle(
        "NAdam",
        nadam,
        ("torch.optim.nadam.NAdam",),
        required=(*_REQUIRED, "momentum_decay"),
        optional=_DECAY,
        state=(*_MOMENTS, "mu_product"),
    ),
    Oracle(
        "RAdam",
        radam,
        ("torch.optim.radam.RAdam",),
        required=_REQUIRED,
        optional=_DECAY,
        state=_MOMENTS,
        warming_up=lambda step: radam_is_warming_up(step["betas"][1], step.count),
        kernels=(Form.FLOAT32_SCALARS,),
        variants=(Form.DECOUPLED_DECAY,),
    ),
)
