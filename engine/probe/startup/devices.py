"""Which device a run uses."""

import os

import torch


def chosen_device(request: str | None) -> torch.device:
    """`request` is the text of `--device`. Plain `cuda` is the local rank's."""
    if request in (None, "auto"):
        has_mps = torch.backends.mps.is_available()
        request = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    device = torch.device(request or "cpu")
    if device.type == "cuda" and device.index is None:
        local_rank = os.environ.get("LOCAL_RANK", "")
        if local_rank.isdigit():
            return torch.device("cuda", int(local_rank) % max(torch.cuda.device_count(), 1))
    return device
