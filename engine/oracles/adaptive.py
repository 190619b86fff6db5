"""Adagrad (Duchi et al., 2011), Adadelta (Zeiler, 2012) and RMSprop (Hinton, 2012; centred as in
Graves, 2013)."""

from .base import WEIGHT, Form, Inputs, Oracle, Outputs, scaled_ratio


def adagrad(step: Inputs) -> Outputs:
    weight, grad = step.decayed()
    total = step.moment("sum", step["initial_accumulator_value"]) + grad * grad
    lr = step["lr"] / (1 + (step.count - 1) * step["lr_decay"])
    update = scaled_ratio(lr, grad, step.root(total))
    return {WEIGHT: weight - update, "sum": total, "step": step.stored_count}


def adadelta(step: Inputs) -> Outputs:
    weight, grad = step.decayed()
    rho, eps = step["rho"], step["eps"]
    square = step.average(step.moment("square_avg"), grad * grad, rho)
    moved = step.moment("acc_delta")
    delta = (moved + eps) ** 0.5 / (square + eps) ** 0.5 * grad
    return {
        WEIGHT: weight - step["lr"] * delta,
        "square_avg": square,
        "acc_delta": step.average(moved, delta * delta, rho),
        "step": step.stored_count,
    }


def rmsprop(step: Inputs) -> Outputs:
    weight, grad = step.decayed()
    spread = step.average(step.moment("square_avg"), grad * grad, step["alpha"])
    stored: Outputs = {"square_avg": spread, "step": step.stored_count}
    if step["centered"]:
        mean = stored["grad_avg"] = step.average(step.moment("grad_avg"), grad, step["alpha"])
        spread = spread - mean * mean
    if not step["momentum"]:
        return {WEIGHT: weight - scaled_ratio(step["lr"], grad, step.root(spread)), **stored}
    buffer = step["momentum"] * step.moment("momentum_buffer") + grad / step.root(spread)
    return {WEIGHT: weight - step["lr"] * buffer, "momentum_buffer": buffer, **stored}


_DECAY = {"weight_decay": 0.0, "maximize": False}
# Textbooks and TensorFlow put eps under the root in these two, unlike in Adam.
_VARIANTS = (Form.EPS_INSIDE_ROOT, Form.DECOUPLED_DECAY, Form.COUNT_FROM_ONE)

ORACLES = (
    Oracle(
        "Adagrad",
        adagrad,
        ("torch.optim.adagrad.Adagrad",),
        required=("lr", "eps"),
        optional={**_DECAY, "lr_decay": 0.0, "initial_accumulator_value": 0.0},
        state=("sum", "step"),
        variants=_VARIANTS,
        settled=True,
    ),
    Oracle(
        "Adadelta",
        adadelta,
        ("torch.optim.adadelta.Adadelta",),
        required=("lr", "rho", "eps"),
        optional=_DECAY,
        state=("square_avg", "acc_delta", "step"),
    ),
    Oracle(
        "RMSprop",
        rmsprop,
        ("torch.optim.rmsprop.RMSprop",),
        required=("lr", "alpha", "eps"),
        optional={**_DECAY, "momentum": 0.0, "centered": False},
        state=("square_avg", "grad_avg", "momentum_buffer", "step"),
        variants=_VARIANTS,
    ),
)
