"""A prefetching thread counts its batches in a variable of the function that trains."""
import sys
import threading

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
sys.setswitchinterval(1e-5)


def train():
    fetched = 0
    lost = []
    done = threading.Event()

    def prefetch():
        nonlocal fetched
        expected = 0
        while not done.is_set():
            fetched += 1
            expected += 1
        lost.append(expected - fetched)

    thread = threading.Thread(target=prefetch)
    thread.start()
    for _ in range(40):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    done.set()
    thread.join()
    print("counts lost:", lost, fetched > 0)


train()
