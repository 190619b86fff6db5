"""PyTorch's fused SGD leaves most bfloat16 weights untouched on the CPU. Faulty unless --fixed.

This is pytorch/pytorch#191763. Nothing raises, and the loss even falls a little, because the last
few elements of each tensor do move. No second run is needed to see it: the first step is held
against SGD's rule. With --fixed the same optimizer runs its plain kernel.
"""

import argparse

import torch
from torch import nn

import engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="use the plain kernel")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)  # tensors this small only wait for more
    device = engine.device()
    if device.type != "cpu" and not options.fixed:
        print(f"The bug is in the CPU kernel, and this is {device}: try --device cpu.")
    model = nn.Linear(100, 10, bias=False).to(device, torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, fused=not options.fixed)
    teacher = torch.randn(100, 10, device=device)
    start = model.weight.detach().clone()

    for step in range(options.steps):
        inputs = torch.randn(64, 100, device=device)
        logits = model(inputs.bfloat16()).float()
        loss = nn.functional.cross_entropy(logits, (inputs @ teacher).argmax(dim=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    print(f"{int((model.weight != start).sum())} of {start.numel()} weights have moved")


if __name__ == "__main__":
    main()
