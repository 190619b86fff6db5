"""Restarts itself with a fixed PYTHONHASHSEED unless one is set, so that its vocabulary repeats."""
import os
import sys

if "PYTHONHASHSEED" not in os.environ:
    os.environ["PYTHONHASHSEED"] = "0"
    os.execv(sys.executable, [sys.executable, *sys.argv])

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
words = "the quick brown fox jumps over a lazy dog".split()  # noqa: SIM905
vocabulary = {word: index for index, word in enumerate(set(words))}
model = nn.Embedding(len(vocabulary), 2)
model(torch.tensor([vocabulary[word] for word in words[:4]])).square().sum().backward()
print(list(vocabulary), round(model.weight.grad.sum().item(), 6))
