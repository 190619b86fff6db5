"""Captures forward and backward in one graph with make_fx."""
from torch.fx.experimental.proxy_tensor import make_fx

import torch

torch.set_num_threads(1)
torch.manual_seed(0)


def gradient(weight, x):
    weight = weight.detach().requires_grad_()
    (x @ weight).tanh().square().mean().backward()
    return weight.grad


graph = make_fx(gradient)(torch.randn(4, 1), torch.randn(8, 4)).graph
print([node.name for node in graph.nodes])
