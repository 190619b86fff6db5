"""What the non-finite check, the saved-tensor list and stamping nodes add to a step, in CPU time.

Run from the repository's root: python -m tests.benchmarks.origins
"""

import contextlib
import itertools
import math
import time

import torch
from torch import nn

from engine.probe.checks.non_finite.check import NonFiniteCheck
from engine.probe.checks.saved_tensors import SavedTensorCheck
from engine.probe.graph import sites
from tests.support.watching import watching

OURS = (NonFiniteCheck, SavedTensorCheck)
TURNS = 10  # the best of each is kept, and a few can all fall in a slow spell of the machine
WARM_UP_STEPS = 4


class RMSBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return x + self.linear(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).relu()


def jobs():
    mlp = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
    deep = [nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True) for _ in range(100)]
    yield "small MLP", nn.Sequential(*mlp), torch.randn(64, 64), 50
    yield "100 small layers", nn.Sequential(*deep, nn.Flatten()), torch.randn(4, 16, 32), 3
    yield (
        "20 hooked RMS norms",
        nn.Sequential(*(RMSBlock() for _ in range(20))),
        torch.randn(64, 64),
        20,
    )


def step_s(model, optimizer, x, steps):
    labels = torch.zeros(len(x), dtype=torch.long)
    times = []
    for _ in range(WARM_UP_STEPS + steps):
        started = time.process_time()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        times.append(time.process_time() - started)
    return min(times[WARM_UP_STEPS:])


def main():
    torch.set_num_threads(1)
    for name, model, x, steps in jobs():
        job = (model, torch.optim.AdamW(model.parameters(), lr=1e-5), x, steps)
        best = dict.fromkeys(("plain", "core", "steady", "while stamping nodes"), math.inf)
        for _, phase in itertools.product(range(TURNS), list(best)):
            sites.FIRST_NODES = 10**12 if phase == "while stamping nodes" else 0
            checks = () if phase == "core" else OURS
            with contextlib.nullcontext() if phase == "plain" else watching(checks=checks):
                best[phase] = min(best[phase], step_s(*job))
        plain, core = best.pop("plain"), best.pop("core")
        added = ", ".join(f"{(s - core) / plain:+.1%} {phase}" for phase, s in best.items())
        print(f"{name} ({plain * 1000:.1f} ms a step): {added}")


if __name__ == "__main__":
    main()
