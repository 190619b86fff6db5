"""Warns from one line on every step, which Python shows once unless the filters are touched."""
import warnings

import numpy as np

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
np.seterr(all="raise")
filters = list(warnings.filters)
for _ in range(30):
    warnings.warn("this dataset is a toy", stacklevel=1)
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
print(warnings.filters == filters, np.geterr())
