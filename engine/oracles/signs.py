"""Rules that follow a sign: Rprop (Riedmiller and Braun, 1993) and Lion (Chen et al., 2023).

Where rounding could flip the sign, either outcome passes.
"""

from dataclasses import replace

from .base import WEIGHT, Inputs, Oracle, Outputs
from .rounding import lift


def rprop(step: Inputs) -> Outputs:
    weight, grad = step.decayed()
    shrink, grow = step["etas"]
    previous = step.moment("prev")
    agreement = grad.sign() * previous.sign()
    turned = agreement < -0.5
    factor = lift(grow).where(agreement > 0.5, lift(shrink).where(turned, 1.0))
    size = (step.moment("step_size", step["lr"]) * factor).clamp(*step["step_sizes"])
    followed = lift(0.0).where(turned, grad)
    product = abs(grad.value * previous.value)
    underflows = (agreement.value != 0) & (product <= weight.precision.smallest)
    outputs = {WEIGHT: weight - followed.sign() * size, "step_size": size, "prev": followed}
    known = {key: value.unknown_where(underflows) for key, value in outputs.items()}
    return {**known, "step": step.stored_count}


def lion(step: Inputs) -> Outputs:
    if not step["weight_decouple"]:  # pytorch_optimizer's name for it
        step = replace(step, settings={**step.settings, "decoupled_weight_decay": False})
    weight, grad = step.decayed()
    beta1, beta2 = step["betas"]
    trend = step.moment("exp_avg")
    return {
        WEIGHT: weight - step["lr"] * step.average(trend, grad, beta1).sign(),
        "exp_avg": step.average(trend, grad, beta2),
    }


ORACLES = (
    Oracle(
        "Rprop",
        rprop,
        ("torch.optim.rprop.Rprop",),
        required=("lr", "etas", "step_sizes"),
        optional={"maximize": False},
        state=("prev", "step_size", "step"),
    ),
    Oracle(
        "Lion",
        lion,
        ("pytorch_optimizer.optimizer.lion.Lion",),
        required=("lr", "betas"),
        optional={
            "weight_decay": 0.0,
            "maximize": False,
            "decoupled_weight_decay": True,
            "weight_decouple": True,
        },
        state=("exp_avg", "step"),
        refused=("fixed_decay", "use_gc", "adanorm", "cautious"),
        settled=True,
    ),
)
