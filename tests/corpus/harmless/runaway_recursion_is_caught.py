"""Sets its own recursion limit, and skips the trees that are too deep for it."""
import sys

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Chain(nn.Linear):
    def forward(self, x, depth):
        return super().forward(self(x, depth - 1) if depth else x).tanh()


model = Chain(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
sys.setrecursionlimit(400)
for depth in (10, 90, 500, 90):
    optimizer.zero_grad()
    try:
        model(torch.randn(4), depth).square().sum().backward()
    except RecursionError:
        print(depth, "is too deep")
        continue
    optimizer.step()
    print(depth, "fits in", sys.getrecursionlimit())
