"""Pickles and copies its model, optimizer, scheduler and scaler whole, and trains on with the copy."""
import copy
import pickle
import pickletools

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
scaler = torch.amp.GradScaler("cpu", init_scale=4.0)


def train(model, optimizer, scheduler, scaler):
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()


state = (model, optimizer, scheduler, scaler)
train(*state)
for thing in (*state, model[0].weight, model[0].weight.grad):
    print(type(thing).__name__, sorted(vars(thing)))
names = {arg for _, arg, _ in pickletools.genops(pickle.dumps(state)) if isinstance(arg, str)}
print(sorted(name for name in names if not name.isdigit()))
state = copy.deepcopy(state)
train(*state)
model = state[0]
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
