"""Closes inherited descriptors and opens socket pairs, on which nothing may arrive or go missing."""
import os
import socket

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
pairs = []
for step in range(200):
    if step == 3:
        os.closerange(3, 256)
        pairs = [socket.socketpair() for _ in range(4)]
        for left, right in pairs:
            left.sendall(b"ping")
            right.sendall(b"pong")
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
print([end.recv(64, socket.MSG_DONTWAIT) for pair in pairs for end in pair])
