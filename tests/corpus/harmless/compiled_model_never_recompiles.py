"""Compiles a model as one graph and the optimizer's step apart, and forbids recompiling them."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def backend(graph, inputs):
    print("graph of", len(graph.graph.nodes), "nodes")
    return graph


compiled = torch.compile(model, backend=backend, fullgraph=True)
update = torch.compile(optimizer.step, backend=backend)
for step in range(30):
    torch._dynamo.config.error_on_recompile = step > 1
    optimizer.zero_grad()
    compiled(torch.randn(8, 4)).square().mean().backward()
    update()
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
