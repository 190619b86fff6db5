"""Training jobs that stress different costs. As a script, it times a block of steps on request."""

import json
import resource
import socket
import sys
import time

import torch
from torch import nn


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


# Each is a way to build (model, inputs, targets), and the steps in a block.
WORKLOADS = {
    "transformer": (lambda: encoder(1000, 256, 4, 4, 1024, (8, 128)), 1),  # arithmetic
    "wide": (lambda: stack([2048] * 13, 16, nn.LayerNorm), 1),  # memory traffic: 50M weights
    "deep": (lambda: encoder(100, 32, 2, 100, 64, (4, 16)), 2),  # 1,203 small tensors
    "mlp": (lambda: stack([64, 128, 128, 10], 64, lambda _: nn.ReLU()), 200),  # Python itself
}


def serve(name, address, anomaly):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.autograd.set_detect_anomaly(anomaly)
    build, steps = WORKLOADS[name]
    model, inputs, targets = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(address)
        while line.recv(1):
            began = time.perf_counter()
            for _ in range(steps):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs), targets).backward()
                optimizer.step()
            step_s = (time.perf_counter() - began) / steps
            peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            line.sendall(json.dumps([step_s, peak_kib]).encode())


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], "anomaly" in sys.argv[3:])
