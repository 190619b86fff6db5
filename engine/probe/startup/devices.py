"""Which device a run uses."""

import os

import torch


def has_gpus() -> bool:
    """Unlike `is_available`, it does not start the driver. Once that has started, a script can no
    longer set `CUDA_VISIBLE_DEVICES`, or use CUDA in a forked child."""
    return torch.cuda.device_count() > 0


def chosen_device(request: str | None) -> torch.device:
    """`request` is the text of `--device`. Plain `cuda` is the local rank's."""
    if request in (None, "auto"):
        has_mps = torch.backends.mps.is_available()
        has_cuda = has_gpus() and torch.cuda.is_available()
        request = "cuda" if has_cuda else "mps" if has_mps else "cpu"
    device = torch.device(request or "cpu")
    if device.type == "cuda" and device.index is None:
        local_rank = os.environ.get("LOCAL_RANK", "")
        if local_rank.isdigit():
            return torch.device("cuda", int(local_rank) % max(torch.cuda.device_count(), 1))
    return device
