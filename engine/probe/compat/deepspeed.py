"""What DeepSpeed's optimizers keep where. None of it is public, so all of it may be missing."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

ENGINE, SCALERS = "deepspeed.runtime.engine", "deepspeed.runtime.fp16.loss_scaler"

# The attributes that list the flat masters and, lined up with them, the model's parameters.
_ZERO_1_AND_2 = ("single_partition_of_fp32_groups", "bit16_groups")
_ZERO_3 = ("fp32_partitioned_groups_flat", "fp16_groups")
_BF16 = ("fp32_groups_flat_partition", "bf16_groups")
_FP16 = ("fp32_groups_flat", "fp16_groups")


class Partition(NamedTuple):
    """This rank's part of one flat master."""

    master: Tensor
    params: list[Tensor]  # of the model, on whichever rank they lie
    group: int  # of the optimizer
    process_group: Any  # the ranks with the other parts, or None
    # If each master gets a `step()` of its own: the groups that the optimizer has during that call.
    groups_in_step: list[int] | None


def inner_optimizer(engine: Any) -> Any:
    return vars(engine).get("basic_optimizer")


def clipping(engine: Any) -> tuple[Any, Any]:
    """During the inner optimizer's step: the limit, and the global norm free of the loss scale."""
    holders = (getattr(vars(engine).get("optimizer"), "__dict__", {}), vars(engine))
    norms = (held["_global_grad_norm"] for held in holders if "_global_grad_norm" in held)
    return getattr(vars(engine).get("_config"), "gradient_clipping", None), next(norms, None)


def partitions(engine: Any) -> Iterator[Partition]:
    held = getattr(vars(engine).get("optimizer"), "__dict__", {})
    kind = next((k for k in (_ZERO_1_AND_2, _ZERO_3, _BF16, _FP16) if held.keys() >= {*k}), None)
    if kind is None:
        return
    process_groups = held.get("real_dp_process_group")
    for at, (master, params) in enumerate(zip(held[kind[0]], held[kind[1]], strict=True)):
        group, in_step = at, [at] if kind is _ZERO_1_AND_2 else None
        if kind is _ZERO_3:
            group = held["sub_group_to_group_id"][at]
            in_step = list(range(len(inner_optimizer(engine).param_groups)))
        ranks = process_groups[at] if process_groups else held.get("dp_process_group")
        yield Partition(master, list(params), group, ranks, in_step)
