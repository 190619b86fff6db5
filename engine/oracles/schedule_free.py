"""Schedule-free SGD, AdamW and RAdam (Defazio et al., 2024).

z takes the steps, x is a weighted average of z, and the gradient is taken at
y = beta x + (1 - beta) z. When the update begins the weights hold y in every form. It leaves y in
the plain form and x in the closure form. The reference form also stores both.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from .adam import average_length, radam_is_warming_up, rectification
from .base import WEIGHT, Inputs, Oracle, Outputs, bias_correction
from .rounding import Rounded, lift

RADAM_LEAST_LENGTH = 4  # the paper's, where PyTorch's RAdam waits for 5

# This step's learning rate, beta, the direction that z moves against, and the moments to store.
Descent = tuple[Any, float, Rounded, Outputs]


def _warmed_lr(step: Inputs) -> float:
    return step["lr"] * min(1.0, (step["k"] + 1) / (step["warmup_steps"] or 1))


def _normalised(step: Inputs) -> tuple[Rounded, Outputs]:
    beta2 = step["betas"][1]
    square = step.average(step.moment("exp_avg_sq"), step.grad * step.grad, beta2)
    root = step.root(square / bias_correction(beta2, step["k"] + 1))
    return step.grad / root, {"exp_avg_sq": square}


def _sgd(step: Inputs) -> Descent:
    return _warmed_lr(step), step["momentum"], step.grad, {}


def _adamw(step: Inputs) -> Descent:
    return _warmed_lr(step), step["betas"][0], *_normalised(step)


def _radam(step: Inputs) -> Descent:
    beta1, beta2 = step["betas"]
    direction, stored = _normalised(step)
    length = average_length(beta2, step["k"] + 1)
    if length > RADAM_LEAST_LENGTH:
        return step["lr"] * rectification(beta2, length), beta1, direction, stored
    return (0.0 if step["silent_sgd_phase"] else step["lr"]), beta1, step.grad, stored


def _update(descend: Callable[[Inputs], Descent], form: str, step: Inputs) -> Outputs:
    lr, beta, direction, stored = descend(step)
    y = step.state.get("y", step.weight)
    z = step.state.get("z", step.weight)
    if step.decay:
        direction = direction + step.decay * (z if step.settings.get("decay_at_z") else y)
    importance = (step["k"] + 1) ** step["r"] * max(lr, step["lr_max"]) ** step["weight_lr_power"]
    total = step["weight_sum"] + importance
    share = importance / total if total else 0.0
    move = lr * direction
    stored["z"] = new_z = z - move
    if form == "":  # x cancels out, so its rounding is no part of the tolerance
        return {
            WEIGHT: step.average(y, z, 1 - share) - move * (1 - lift(beta) * (1 - share)),
            **stored,
        }
    x = step.state.get("x", y) if form == "Reference" else step.average(y, z, 1 / beta)
    x = step.average(x, new_z, 1 - share)
    if form == "Closure":
        return {WEIGHT: x, **stored}
    y = step.average(x, new_z, beta)
    return {WEIGHT: y, "x": x, "y": y, **stored}


def _warming_up(step: Inputs) -> bool:
    if "warmup_steps" in step.settings:
        return step["k"] < step["warmup_steps"]
    return radam_is_warming_up(step["betas"][1], step["k"] + 1)


def _oracle(base: str, descend: Callable[[Inputs], Descent], form: str, **options: Any) -> Oracle:
    module = "_".join(filter(None, (base, "schedulefree", form))).lower()
    name = f"{base}ScheduleFree{form}"
    own_settings = ("momentum",) if descend is _sgd else ("betas", "eps")
    return Oracle(
        name,
        partial(_update, descend, form),
        (f"schedulefree.{module}.{name}",),
        required=("lr", "k", "r", "weight_sum", "lr_max", "weight_lr_power", *own_settings),
        optional={"weight_decay": 0.0, **options},
        state=("z", "exp_avg_sq", *(("x", "y") if form == "Reference" else ())),
        warming_up=_warming_up,
    )


ORACLES = (
    *(_oracle("SGD", _sgd, form, warmup_steps=0) for form in ("", "Closure", "Reference")),
    *(_oracle("AdamW", _adamw, form, warmup_steps=0) for form in ("", "Closure")),
    _oracle("AdamW", _adamw, "Reference", warmup_steps=0, decay_at_z=False),
    *(_oracle("RAdam", _radam, form, silent_sgd_phase=False) for form in ("", "Closure")),
)
