"""Opens data shards until no file descriptor is left, and trains with them all open."""
import os
import resource

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
optimizer.zero_grad()  # torch imports more on first use, which needs a descriptor
resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
shards = []
try:
    while True:
        shards.append(os.open(os.devnull, os.O_RDONLY))
except OSError as error:
    print(error.strerror)
for _ in range(5):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
os.close(shards.pop())  # torch imports at exit, too
