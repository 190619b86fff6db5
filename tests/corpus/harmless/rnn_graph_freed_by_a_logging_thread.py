"""Hands the loss of a long RNN to a logging thread, which drops the last reference to it."""
import queue
import threading

import torch
from torch import nn

threading.stack_size(1 << 20)  # so that a short graph is deep enough
torch.set_num_threads(1)
torch.manual_seed(0)
cell = nn.RNNCell(2, 2)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.05)


def unroll(sequence):
    hidden = None
    for x in sequence:
        hidden = cell(x, hidden)
    return hidden.square().sum()


inbox = queue.Queue()
inbox.put(unroll(torch.randn(4_000, 1, 2)))
inbox.queue[0].backward()
optimizer.step()
logger = threading.Thread(target=lambda: print("loss", round(inbox.get().item(), 6)))
logger.start()
logger.join()
print("done")
