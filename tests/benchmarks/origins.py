"""What the non-finite check, the line map and the saved-tensor list add to a step, in CPU time.

Run from the repository's root: python -m tests.benchmarks.origins
"""

import statistics
import time

import torch
from torch import nn

from engine.probe.origin import sites
from engine.probe.origin.check import NonFiniteCheck
from engine.probe.saved import SavedTensorCheck
from tests.support.watching import watching

OURS = (sites.Sites, NonFiniteCheck, SavedTensorCheck)
TURNS = 5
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
    yield "small MLP", nn.Sequential(*mlp), torch.randn(64, 64), 200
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
    return statistics.median(times[WARM_UP_STEPS:])


def main():
    torch.set_num_threads(1)
    for name, model, x, steps in jobs():
        job = (model, torch.optim.AdamW(model.parameters(), lr=1e-5), x, steps)
        shares = {"steady": [], "while tracing lines": []}
        for _ in range(TURNS):
            plain = step_s(*job)
            with watching(checks=()):
                core = step_s(*job)
            for phase, first_events in zip(shares, (0, 10**12), strict=True):
                sites.FIRST_EVENTS = first_events
                with watching(checks=OURS):
                    shares[phase].append((step_s(*job) - core) / plain)
        added = ", ".join(f"{statistics.median(s):+.1%} {phase}" for phase, s in shares.items())
        print(f"{name} ({plain * 1000:.1f} ms a step): {added}")


if __name__ == "__main__":
    main()
