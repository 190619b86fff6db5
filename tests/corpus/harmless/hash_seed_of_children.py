"""Checks that neither it nor its children have a fixed hash seed, as a reproducibility report does."""
import os
import subprocess
import sys

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
print("PYTHONHASHSEED:", os.environ.get("PYTHONHASHSEED"), sys.flags.hash_randomization)
child = [sys.executable, "-c", "import os; print(os.environ.get('PYTHONHASHSEED'), hash('word'))"]
answers = [subprocess.check_output(child, text=True).split() for _ in range(2)]
print("in children:", answers[0][0], "and their hashes differ:", answers[0][1] != answers[1][1])
