"""A NaN from the square root of negative predictions, and its fix.

    tui run nonfinite                              the NaN arises in the forward pass, at step 0
    tui run nonfinite -- --fixed                   healthy
    tui run nonfinite -- --fault late-backward     a finite loss with NaN gradients, much later

The model predicts a variance, and the loss compares standard deviations.
"""

import argparse

import torch
from torch import Tensor, nn

import engine

STEPS = 200
REPEATED_AT_STEP = 137


def root_loss(variance: Tensor, deviation: Tensor) -> Tensor:
    """Nothing keeps a linear layer's output positive."""
    predicted = torch.sqrt(variance)
    return nn.functional.mse_loss(predicted, deviation)


def safe_loss(variance: Tensor, deviation: Tensor) -> Tensor:
    predicted = torch.sqrt(nn.functional.softplus(variance))
    return nn.functional.mse_loss(predicted, deviation)


def smoothness(variance: Tensor, other_view: Tensor) -> Tensor:
    """A distance is finite at 0, but its slope there is not."""
    distance = (variance - other_view).square().sum(dim=1).sqrt()
    return distance.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--fixed", action="store_true", help="keep the variance positive")
    choice.add_argument("--fault", choices=["late-backward"], help="plant this fault instead")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = engine.device()
    model = nn.Linear(2, 1)
    nn.init.constant_(model.weight, -0.3)
    nn.init.constant_(model.bias, -0.1)
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    criterion = safe_loss if options.fixed or options.fault else root_loss

    for step in range(STEPS):
        features = (0.5 + torch.rand(4, 2)).to(device)
        variance = model(features)
        loss = criterion(variance, deviation=0.5 * features.sum(dim=1, keepdim=True))
        if options.fault == "late-backward":
            jitter = 0.05 * torch.randn(4, 2)
            if step == REPEATED_AT_STEP:  # an augmentation that happens to change nothing
                jitter[2] = 0
            loss = loss + 0.01 * smoothness(variance, model(features + jitter.to(device)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 40 == 0 or step == STEPS - 1:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
