"""Keeps Adam's moments offloaded except during the step, with a pair of step hooks."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
offloaded = []


def fetch(*_):
    while offloaded:
        moment, values = offloaded.pop()
        moment.untyped_storage().resize_(values.untyped_storage().nbytes())
        moment.copy_(values)


def offload(*_):
    for state in optimizer.state.values():
        for moment in (state["exp_avg"], state["exp_avg_sq"]):
            offloaded.append((moment, moment.clone()))
            moment.untyped_storage().resize_(0)


optimizer.register_step_pre_hook(fetch)
optimizer.register_step_post_hook(offload)
for _ in range(4):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
