"""Compiles a step with clipping and the optimizer inside, and counts graphs, breaks and frames."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def backend(graph, inputs):
    print("graph of", len(graph.graph.nodes), "nodes")
    return graph


@torch.compile(backend=backend)
def step(x):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()


for _ in range(4):
    print("loss", round(step(torch.randn(8, 4)).item(), 6))
counters = torch._dynamo.utils.counters
print("graph breaks:", sum(counters["graph_break"].values()), "frames:", dict(counters["frames"]))
