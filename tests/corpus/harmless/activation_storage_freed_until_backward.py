"""Frees a saved activation after the forward, and recomputes it when backward gets there."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(4):
    optimizer.zero_grad()
    x = torch.randn(8, 4)
    hidden = model[:2](x)
    output = model[2](hidden)
    size = hidden.untyped_storage().nbytes()
    hidden.untyped_storage().resize_(0)

    def recompute(gradient, x=x, hidden=hidden, size=size):
        hidden.untyped_storage().resize_(size)
        hidden.data.copy_(torch.tanh(torch.addmm(model[0].bias, x, model[0].weight.t())))

    output.register_hook(recompute)
    output.square().mean().backward()
    optimizer.step()
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
