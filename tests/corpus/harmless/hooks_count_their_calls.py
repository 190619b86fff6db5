"""Counts the calls of its pack, unpack, tensor, module and optimizer hooks, and of its properties."""
import collections

from torch.utils.checkpoint import checkpoint

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
calls = collections.Counter()


def counting(name, passes_on=False):
    def hook(first, *_):
        calls[name] += 1
        return first if passes_on else None

    return hook


class Net(nn.Sequential):
    @property
    def device(self):
        calls["device"] += 1
        return self[0].weight.device

    def extra_repr(self):
        calls["repr"] += 1
        return ""


model = Net(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
model[0].register_forward_hook(counting("forward"))
model[2].register_full_backward_hook(counting("backward"))
model[0].weight.register_hook(counting("gradient"))
model.register_state_dict_pre_hook(counting("model state"))
optimizer.register_state_dict_pre_hook(counting("optimizer state"))
optimizer.register_step_post_hook(counting("step"))
for _ in range(4):
    optimizer.zero_grad()
    with torch.autograd.graph.saved_tensors_hooks(counting("pack", True), counting("unpack", True)):
        output = checkpoint(model, torch.randn(8, 4, device=model.device), use_reentrant=False)
        output.square().mean().backward()
    optimizer.step()
print(sorted(calls.items()))
