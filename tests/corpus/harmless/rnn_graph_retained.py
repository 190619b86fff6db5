"""Goes back twice through a long unrolled RNN with retain_graph, and then drops the graph."""
import resource

import torch
from torch import nn

# With an eighth of the usual stack, a short graph is deep enough.
resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, 1 << 20))
torch.set_num_threads(1)
torch.manual_seed(0)
cell = nn.RNNCell(2, 2)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.05)


def unroll(sequence):
    hidden = None
    for x in sequence:
        hidden = cell(x, hidden)
    return hidden.square().sum()


loss = unroll(torch.randn(4_000, 1, 2))
loss.backward(retain_graph=True)
(0.5 * loss).backward(retain_graph=True)
optimizer.step()
del loss
print("gradient", round(cell.weight_hh.grad.sum().item(), 6))
