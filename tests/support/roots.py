"""A model that takes a square root, and batches that spoil it at a chosen step."""

import torch
from torch import nn


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


ROOT_LINE = Root.forward.__code__.co_firstlineno + 1


def positive_model():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Sequential(Root()))
    nn.init.eye_(model[0].weight)
    return model


def train(model, batches, loss_of=torch.mean, optimizer=None, accumulate=1):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1e-4)
    for index, x in enumerate(batches):
        loss_of(model(x)).backward()
        if index % accumulate == accumulate - 1:
            optimizer.step()
            optimizer.zero_grad()


def batches(count, bad_at, value):
    data = torch.ones(count, 3, 2)
    data[bad_at, 1, 0] = value
    return data
