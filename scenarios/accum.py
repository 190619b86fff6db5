"""Gradient accumulation equals the full batch.

Two copies of one model see the same data. One takes each batch whole, the other in microbatches
whose gradients add up. If each microbatch's loss is weighted by its share of the batch, the two
stay equal step after step.

    --fault unscaled   forgets the weighting, so the gradient is several times too large
    --fault uneven     weights unequal microbatches equally, so small ones count for too much
"""

import argparse
import copy

import torch
from torch import nn

import engine


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Gradient accumulation beside a full batch.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--features", type=int, default=16)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--fault", choices=["unscaled", "uneven"])
    options = parser.parse_args()
    if not 1 <= options.microbatches <= options.batch:
        parser.error("--microbatches must be between 1 and --batch")
    return options


def microbatch_sizes(batch: int, count: int) -> list[int]:
    """They grow, as they do when sequences are packed by length."""
    spare = batch - count
    ends = [spare * index**2 // count**2 + index for index in range(count + 1)]
    return [end - start for start, end in zip(ends, ends[1:], strict=False)]


def main() -> None:
    options = parse_arguments()
    torch.set_num_threads(1)  # a model this small only loses time to more
    device = engine.device()
    torch.manual_seed(0)

    model = nn.Sequential()
    model.add_module("body", nn.Linear(options.features, options.width))
    model.add_module("activation", nn.Tanh())
    model.add_module("head", nn.Linear(options.width, 1))
    model.to(device)
    twin = copy.deepcopy(model)
    engine.watch(model, name="accumulated")
    engine.watch(twin, name="full batch")
    optimizer = torch.optim.SGD(model.parameters(), lr=options.lr)
    twin_optimizer = torch.optim.SGD(twin.parameters(), lr=options.lr)
    engine.compare("accumulated vs full batch", model, twin)

    direction = torch.randn(options.features, 1, device=device) / options.features**0.5
    sizes = microbatch_sizes(options.batch, options.microbatches)
    for step in range(options.steps):
        inputs = torch.randn(options.batch, options.features, device=device)
        targets = torch.sin(inputs @ direction) + 0.05 * torch.randn_like(inputs[:, :1])

        optimizer.zero_grad()
        for x, y in zip(inputs.split(sizes), targets.split(sizes), strict=True):
            share = len(x) / options.batch
            if options.fault == "unscaled":
                share = 1.0
            elif options.fault == "uneven":
                share = 1 / options.microbatches
            (nn.functional.mse_loss(model(x), y) * share).backward()
        optimizer.step()

        twin_optimizer.zero_grad()
        loss = nn.functional.mse_loss(twin(inputs), targets)
        loss.backward()
        twin_optimizer.step()

        engine.compare("accumulated vs full batch", model, twin, rtol=1e-4, atol=1e-5)
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    print(f"finished {options.steps} steps")


if __name__ == "__main__":
    main()
