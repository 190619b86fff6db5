"""Which device a run uses. As a program, it prints why a device is not available, if it is not."""

import os
import sys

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


def absence(request: str | None, ranks: int = 1) -> str:
    """Why this machine cannot give `--device` to that many ranks; empty if it can."""
    kind, _, index = (request or "").partition(":")
    if kind not in ("cuda", "mps"):
        return ""
    count = torch.cuda.device_count() if kind == "cuda" else int(torch.backends.mps.is_available())
    needed = int(index) + 1 if index else ranks if kind == "cuda" else 1
    if count >= needed:
        return ""
    found = f"only {count}, and this run needs {needed}" if count else f"no {kind} device"
    return f"--device {request} is not available: torch finds {found}. Try --device cpu"


if __name__ == "__main__":
    print(absence(sys.argv[1], int(sys.argv[2])))
