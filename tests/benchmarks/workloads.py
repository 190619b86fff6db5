"""Training jobs that stress different costs. As a script, it times a block of steps on request.

Each job builds its model and returns the function that takes one step.
"""

import functools
import json
import math
import random
import resource
import socket
import sys
import time

import torch
from torch import nn
from torch.nn import functional as F


def encoder(vocabulary, width, heads, depth, hidden, shape):
    options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
    blocks = (nn.TransformerEncoderLayer(width, heads, hidden, **options) for _ in range(depth))
    model = nn.Sequential(
        nn.Embedding(vocabulary, width), *blocks, nn.Flatten(0, 1), nn.Linear(width, vocabulary)
    )
    ids = torch.randint(vocabulary, shape)
    return model, ids, ids.flatten().roll(1)


def stack(widths, rows, between):
    layers = []
    for inputs, outputs in zip(widths, widths[1:], strict=False):
        layers += [nn.Linear(inputs, outputs), between(outputs)]
    classes = torch.randint(widths[-1], (rows,))
    return nn.Sequential(*layers[:-1]), torch.randn(rows, widths[0]), classes


def descending(loss_of, optimizer):
    def step():
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()

    return step


def supervised(model, inputs, targets):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    return descending(lambda: F.cross_entropy(model(inputs), targets), optimizer)


def episodes():
    """REINFORCE drives a car up a hill. Most of the time is Python's, and no two graphs match."""
    driver = nn.Sequential(nn.Linear(2, 48), nn.ReLU(), nn.Linear(48, 3))
    tensor = functools.partial(torch.tensor, device=torch.get_default_device())

    def drive(position, velocity, throttle):
        for _ in range(400):
            velocity += (throttle - 2.5 * math.cos(3 * position)) * 1e-5
            position += velocity * 1e-2
        return position, velocity

    def loss_of():
        state, log_probs, heights = (random.uniform(-0.6, -0.4), 0.0), [], []
        for _ in range(random.randrange(30, 90)):
            choices = F.log_softmax(driver(tensor(state)), dim=0)
            gear = choices.detach().exp().multinomial(1).item()
            state = drive(*state, throttle=gear - 1)
            log_probs.append(choices[gear])
            heights.append(math.sin(3 * state[0]))
        return -(torch.stack(log_probs) * tensor(heights)).mean()

    return descending(loss_of, torch.optim.Adam(driver.parameters(), lr=1e-4))


class Mixture(nn.Module):
    """Each row goes to one expert, so a third or more of them sit a step out."""

    def __init__(self, width, count):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(
            stack([width, 2 * width, width], 0, lambda _: nn.SiLU())[0] for _ in range(count)
        )

    def forward(self, x):
        shares, routes = self.router(x).softmax(1).max(1)
        mixed = torch.zeros_like(x)
        for route in set(routes.tolist()):
            (rows,) = torch.where(routes == route)
            mixed = mixed.index_add(0, rows, self.experts[route](x[rows]))
        return mixed * shares.unsqueeze(1)


def experts():
    model = Mixture(width=64, count=32)

    def loss_of():
        x = torch.randn(32, 64, device=model.router.weight.device)
        return F.mse_loss(model(x), x.flip(1))

    return descending(loss_of, torch.optim.AdamW(model.parameters(), lr=1e-4))


def sparse():
    """Skip-gram on a table of a million rows, of which a step names under 1%."""
    words = 1_000_000
    table = nn.Embedding(words, 64, sparse=True, dtype=torch.bfloat16)

    def loss_of():
        centre, near, far = table(torch.randint(words, (3, 2730), device=table.weight.device))
        return F.softplus((centre * (far - near)).float().sum(1)).mean()

    return descending(loss_of, torch.optim.SGD(table.parameters(), lr=20.0))


def fused():
    """Each of 195 tensors has an optimizer, which steps as soon as its gradient is ready."""
    model, inputs, targets = encoder(100, 64, 2, 16, 128, (4, 16))
    for weight in model.parameters():
        optimizer = torch.optim.Adam([weight], lr=1e-5)

        def apply(weight, optimizer=optimizer):
            optimizer.step()
            weight.grad = None

        weight.register_post_accumulate_grad_hook(apply)
    return lambda: F.cross_entropy(model(inputs), targets).backward()


def mixed_precision(model, inputs, targets):
    def loss_of():
        with torch.autocast(inputs.device.type, torch.bfloat16):
            return F.cross_entropy(model(inputs), targets)

    return descending(loss_of, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True))


def convnet():
    """49 convolutions in four stages, on 128 images of 224 by 224."""
    layers, width = [nn.Conv2d(3, 64, 4, stride=4)], 64
    for stage in (64, 128, 256, 512):
        for _ in range(12):
            conv = nn.Conv2d(width, stage, 3, stride=stage // width, padding=1, bias=False)
            layers, width = [*layers, conv, nn.BatchNorm2d(stage), nn.ReLU()], stage
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))
    images = torch.randn(128, 3, 224, 224).to(memory_format=torch.channels_last)
    model.to(memory_format=torch.channels_last)
    return mixed_precision(model, images, torch.randint(1000, (128,)))


# Each is a job, and the steps in a block.
WORKLOADS = {
    "transformer": (lambda: supervised(*encoder(1000, 256, 4, 4, 1024, (8, 128))), 1),  # arithmetic
    "wide": (lambda: supervised(*stack([2048] * 13, 16, nn.LayerNorm)), 1),  # 50M weights
    "deep": (lambda: supervised(*encoder(100, 32, 2, 100, 64, (4, 16))), 2),  # 1,203 small tensors
    "mlp": (lambda: supervised(*stack([64, 128, 128, 10], 64, lambda _: nn.ReLU())), 200),  # Python
    "episodes": (episodes, 10),
    "experts": (experts, 16),
    "sparse": (sparse, 8),
    "fused": (fused, 2),
}
# These fill a GPU, and are too slow for a CPU.
LARGE_WORKLOADS = {
    "language": (lambda: mixed_precision(*encoder(50304, 768, 12, 12, 3072, (16, 1024))), 1),
    "convnet": (convnet, 1),
}
FEWEST_GPU_STEPS = 4  # in a block, since the host must get ahead of the device as it does in a run


def serve(name, device, address, anomaly):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)  # every process meets the same episodes
    # Its test for NaN cannot read a sparse gradient.
    torch.autograd.set_detect_anomaly(anomaly, check_nan=name != "sparse")
    build, steps = (WORKLOADS | LARGE_WORKLOADS)[name]
    on_gpu = device == "cuda"
    steps = max(steps, FEWEST_GPU_STEPS) if on_gpu else steps
    with torch.device(device):
        step = build()
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(address)
        while line.recv(1):
            began = time.perf_counter()
            for _ in range(steps):
                step()
            torch.get_device_module(device).synchronize()
            step_s = (time.perf_counter() - began) / steps
            host_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peak_kib = torch.cuda.max_memory_allocated() / 1024 if on_gpu else host_kib
            line.sendall(json.dumps([step_s, peak_kib]).encode())


if __name__ == "__main__":
    serve(*sys.argv[1:4], "anomaly" in sys.argv[4:])
