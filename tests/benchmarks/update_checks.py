"""The CPU time of the update and twin checks, as a share of a step, once the first steps are past.

python -m tests.benchmarks.update_checks
"""

import time

import torch
from torch import nn

from tests.support.optimizers import UPDATE_CHECKS
from tests.support.watching import watching

HOOKS = ("step_began", "step_ended", "step_measured")


def stack(width, depth):
    layers = [m for _ in range(depth) for m in (nn.Linear(width, width), nn.LayerNorm(width))]
    return nn.Sequential(*layers)


def encoder(width, hidden, depth):
    layer = nn.TransformerEncoderLayer(width, 2, hidden, 0.0, batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)


def mlp():
    layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*layers)


# The model, its input's shape, and the steps to skip and to time.
JOBS = {
    "transformer": (lambda: encoder(256, 1024, 4), (8, 128, 256), 5, 12),
    "wide": (lambda: stack(2048, 12), (16, 2048), 5, 12),
    "deep": (lambda: encoder(32, 64, 100), (4, 16, 32), 10, 24),
    "mlp": (mlp, (64, 64), 1000, 3000),
}


def timed(kind, spent):
    def hook(name):
        def call(self, update):
            start = time.process_time()
            getattr(kind, name)(self, update)
            spent[0] += time.process_time() - start

        return call

    return type(kind.__name__, (kind,), {name: hook(name) for name in HOOKS if name in vars(kind)})


def measure(build, shape, skipped, steps):
    spent = [0.0]
    with watching(checks=[timed(kind, spent) for kind in UPDATE_CHECKS]):
        model, inputs = build(), torch.randn(shape)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        for step in range(skipped + steps):
            if step == skipped:
                first_s, spent[0], start = spent[0], 0.0, time.process_time()
            optimizer.zero_grad()
            model(inputs).sin().mean().backward()
            optimizer.step()
        return first_s, spent[0] / steps, (time.process_time() - start) / steps


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, job in JOBS.items():
        first_s, checks_s, step_s = measure(*job)
        print(
            f"{name}: {1e3 * checks_s:.3f} ms of a {1e3 * step_s:.1f} ms watched step "
            f"({checks_s / step_s:.1%}), after {first_s:.2f} s on the first {job[2]} steps"
        )
