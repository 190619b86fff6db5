"""Which ranks share a parameter, as shards or as replicas. It uses no collective."""

from typing import Any

import torch.distributed as dist
from torch import nn

from ..compat.modules import replicas_part_by_design
from ..compat.tensors import local_shard


def shard_and_replica_ranks(tensor: Any) -> tuple[list[int], list[int]]:
    """For a DTensor: the ranks with its other shards, and those with copies of this shard."""
    if local_shard(tensor) is None:
        return [], []
    mesh = tensor.device_mesh
    here = mesh.get_coordinate()
    if here is None:
        return [], []

    def along(free: list[bool]) -> list[int]:
        index = tuple(
            slice(None) if is_free else at for is_free, at in zip(free, here, strict=True)
        )
        ranks = sorted(mesh.mesh[index].flatten().tolist())
        return ranks if len(ranks) > 1 else []

    replicated = [placement.is_replicate() for placement in tensor.placements]
    sharded = [not (p.is_replicate() or p.is_partial()) for p in tensor.placements]
    return along(sharded), along(replicated)


def ranks_of(group: Any) -> list[int]:
    """Empty for None, or for a single rank."""
    ranks = sorted(dist.get_process_group_ranks(group)) if group is not None else []
    return ranks if len(ranks) > 1 else []


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def ddp_replicas(module: nn.Module) -> tuple[list[int], list[nn.Parameter]]:
    """For a DDP wrapper: its ranks, and the parameters that it promises to keep equal on them."""
    if not isinstance(module, nn.parallel.DistributedDataParallel):
        return [], []
    group = vars(module).get("process_group")
    if group is None or not has_process_group():
        return [], []
    ranks = sorted(dist.get_process_group_ranks(group))
    if replicas_part_by_design(module):
        ranks = [dist.get_rank()]
    ignored = set(vars(module).get("parameters_to_ignore", ()))
    kept = [p for name, p in nn.Module.named_parameters(module.module) if name not in ignored]
    return ranks, kept
