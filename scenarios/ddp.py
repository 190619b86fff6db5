"""Data-parallel replicas stay equal: run it with `--nproc 2`.

Each rank trains a half-precision model through the DDP wrapper, on data of its own. The gradients
of the microbatches are summed in fp32, and SGD updates fp32 master weights, in two groups with
their own rates and decay. Each update is compared with one worked out by hand.

    --fault no-sync         keeps every microbatch under no_sync(), so nothing is averaged
    --fault one-rank-clip   clips the gradients on rank 0 alone
"""

import argparse
import contextlib
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import engine

GROUPS = {"body": {"lr": 0.04, "weight_decay": 0.05}, "head": {"lr": 0.08, "weight_decay": 0.02}}
MAX_NORM = 0.25


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="DDP with fp32 accumulation.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--fault", choices=["no-sync", "one-rank-clip"])
    return parser.parse_args()


def join_ranks(device: torch.device) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        print("This is a single rank. For replicas: tui run ddp --nproc 2")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def train(options: argparse.Namespace, device: torch.device) -> None:
    rank, dtype = dist.get_rank(), getattr(torch, options.dtype)
    torch.manual_seed(rank)  # DDP starts every replica from rank 0's weights
    model = nn.Sequential()
    model.add_module("body", nn.Linear(10, 32))
    model.add_module("activation", nn.ReLU())
    model.add_module("head", nn.Linear(32, 3))
    wrapper = DistributedDataParallel(model.to(device, dtype))

    weights = dict(model.named_parameters())
    masters = {name: weight.detach().float() for name, weight in weights.items()}
    groups: list[dict[str, Any]] = [
        {
            "name": layer,
            "params": [m for n, m in masters.items() if n.startswith(layer)],
            **settings,
        }
        for layer, settings in GROUPS.items()
    ]
    optimizer = torch.optim.SGD(groups)

    for step in range(options.steps):
        sums = {name: torch.zeros_like(master) for name, master in masters.items()}
        for _ in range(options.microbatches):
            inputs = torch.randn(16, 10, device=device)
            # Each microbatch is averaged over the ranks, since its gradient is then taken away.
            with wrapper.no_sync() if options.fault == "no-sync" else contextlib.nullcontext():
                logits = wrapper(inputs.to(dtype)).float()
                loss = nn.functional.cross_entropy(logits, inputs[:, :3].argmax(1))
                (loss / options.microbatches).backward()
            for name, weight in weights.items():
                assert weight.grad is not None
                sums[name] += weight.grad
                weight.grad = None

        for name, master in masters.items():
            master.grad = sums[name]
        if rank == 0 or options.fault != "one-rank-clip":
            nn.utils.clip_grad_norm_(masters.values(), MAX_NORM)
        by_hand = {}
        for name, master in masters.items():
            settings = GROUPS[name.partition(".")[0]]
            by_hand[name] = master - settings["lr"] * (
                sums[name] + settings["weight_decay"] * master
            )
        optimizer.step()
        with torch.no_grad():
            for name, weight in weights.items():
                weight.copy_(masters[name])

        engine.compare("SGD vs by hand", masters, by_hand)
        if rank == 0 and step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


def main() -> None:
    options, device = parse_arguments(), engine.device()
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    join_ranks(device)
    try:
        train(options, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
