"""SGD with momentum (Sutskever et al., 2013) and averaged SGD (Polyak and Juditsky, 1992)."""

from .base import WEIGHT, Form, Inputs, Oracle, Outputs, Written, with_decay
from .lines import Vocabulary


def sgd(step: Inputs) -> Outputs:
    weight, grad = step.decayed()
    lr, momentum = step["lr"], step["momentum"]
    if not momentum:
        return {WEIGHT: weight - lr * grad}
    if Form.BUFFER_HOLDS_STEP in step.forms:
        grad, lr = lr * grad, 1.0
    elif Form.BUFFER_HOLDS_DESCENT in step.forms:
        grad, lr = -lr * grad, -1.0
    dampening = momentum if Form.BUFFER_IS_AVERAGE in step.forms else step["dampening"]
    if "momentum_buffer" in step.state or Form.BUFFER_FROM_ZERO in step.forms:
        buffer = momentum * step.moment("momentum_buffer") + (1 - dampening) * grad
    else:
        buffer = 1.0 * grad
    direction = grad + momentum * buffer if step["nesterov"] else buffer
    return {WEIGHT: weight - lr * direction, "momentum_buffer": buffer}


def _sgd_spellings(step: Inputs) -> list[tuple[str, ...]]:
    """The buffer as a sum of gradients, as their average, and as a sum of steps."""
    if not step["momentum"]:
        return [with_decay(step, "update = lr * g")] * 3
    damped = step["dampening"] and "momentum_buffer" in step.state
    direction = "(g + momentum * buf)" if step["nesterov"] else "buf"
    stride = "lr * g + momentum * buf" if step["nesterov"] else "buf"
    forms = (
        ("(1 - dampening) * g" if damped else "g", f"lr * {direction}"),
        ("(1 - momentum) * g", f"lr * {direction}"),
        ("lr * g", stride),
    )
    return [
        with_decay(step, f"buf = momentum * buf_old + {new}", f"update = {update}")
        for new, update in forms
    ]


_WRITTEN_SGD = Written(
    _sgd_spellings,
    lambda step: {"momentum": step["momentum"], "dampening": step["dampening"]},
    Vocabulary(
        stored=(("buf", "momentum_buffer"),),
        mistaken=(
            *(("momentum", "1 - momentum"), ("momentum", "lr"), ("dampening", "1 - dampening")),
            *(("buf", "buf_old"), ("buf", "g"), ("buf", "lr * buf"), ("buf_old", "g")),
            ("g", "grad"),
        ),
    ),
)


def asgd(step: Inputs) -> Outputs:
    weight, grad = step.decayed()
    lr, lambd = step["lr"], step["lambd"]
    eta, mu = step.state.get("eta", lr), step.state.get("mu", 1.0)
    weight = weight * (1 - lambd * eta) - eta * grad
    return {
        WEIGHT: weight,
        "ax": step.average(step.moment("ax"), weight, 1 - mu),
        "eta": lr / (1 + lambd * lr * step.count) ** step["alpha"],
        "mu": 1 / max(1, step.count - step["t0"]),
        "step": step.stored_count,
    }


ORACLES = (
    Oracle(
        "SGD",
        sgd,
        ("torch.optim.sgd.SGD",),
        required=("lr",),
        optional={
            "momentum": 0.0,
            "dampening": 0.0,
            "nesterov": False,
            "weight_decay": 0.0,
            "maximize": False,
        },
        state=("momentum_buffer", "step"),
        variants=(
            Form.DECOUPLED_DECAY,
            Form.BUFFER_FROM_ZERO,
            Form.BUFFER_IS_AVERAGE,
            Form.BUFFER_HOLDS_STEP,
            Form.BUFFER_HOLDS_DESCENT,
        ),
        settled=True,
        written=_WRITTEN_SGD,
    ),
    Oracle(
        "ASGD",
        asgd,
        ("torch.optim.asgd.ASGD",),
        required=("lr", "lambd", "alpha", "t0"),
        optional={"weight_decay": 0.0, "maximize": False},
        state=("ax", "eta", "mu", "step"),
    ),
)
