"""Who this process is: its script, its rank, and the job that it belongs to."""

import multiprocessing
import os
import sys

import torch

from ...records.run import Hello
from ..training.placement import has_process_group


def own_hello() -> Hello:
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if has_process_group():
        rank = str(torch.distributed.get_rank())
        world_size = str(torch.distributed.get_world_size())
    distributed = rank.isdigit() and world_size.isdigit()
    ranks_here = os.environ.get("LOCAL_WORLD_SIZE", world_size)
    return Hello(
        rank=int(rank) if distributed else 0,
        pid=os.getpid(),
        distributed=distributed,
        world_size=int(world_size) if distributed else 1,
        torch_version=str(torch.__version__),
        argv=_argv(),
        python=sys.executable,
        job=_job(distributed),
        spans_machines=distributed and ranks_here != world_size,
    )


def _argv() -> list[str]:
    """A child of `multiprocessing` has its parent's."""
    words = [str(word) for word in sys.argv]
    module = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "__main__")
    return words if module == "__main__" else ["-m", module.removesuffix(".__main__"), *words[1:]]


def _job(distributed: bool) -> str:
    if distributed:
        return f"port {os.environ.get('MASTER_PORT', 'unknown')}"
    parent = multiprocessing.parent_process()
    return f"children of {parent.pid}" if parent else f"process {os.getpid()}"
