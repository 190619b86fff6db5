"""Changes a saved tensor in place, so its first backward raises, with no warning before it."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
output = model(torch.randn(8, 4)).sigmoid()
output += 1
output.sum().backward()
