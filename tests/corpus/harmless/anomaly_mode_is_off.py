"""Asks whether anomaly mode is on, in its loop, its forward and its backward, and around its own use."""
import warnings

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")


def log(where):
    print(where, torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())


def step():
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4)).square().mean()
    loss.backward()
    optimizer.step()
    log("loop")


model[0].register_forward_hook(lambda *_: log("forward"))
model[0].weight.register_hook(lambda _: log("backward"))
log("start")
step()
with torch.autograd.detect_anomaly():
    step()
step()
torch.autograd.set_detect_anomaly(True, check_nan=False)
step()
torch.autograd.set_detect_anomaly(False)
step()
