"""Trains, and then captures the model with fx, export and torch.func."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
x = torch.randn(8, 4)
print(torch.fx.symbolic_trace(model).code)
for strict in (False, True):
    graph = torch.export.export(model, (x,), strict=strict).graph
    print([(node.name, "_torch_tui" in str(node.meta), "/probe/" in str(node.meta)) for node in graph.nodes])
weights = dict(model.named_parameters())
gradient = torch.func.grad(lambda w, row: torch.func.functional_call(model, w, row).sum())
print(round(torch.func.vmap(gradient, (None, 0))(weights, x)["0.weight"].sum().item(), 6))
