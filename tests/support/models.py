"""Small models and batches for tests that train."""

import torch
from torch import nn


def mlp(inputs=4, outputs=1, *middle):
    return nn.Sequential(nn.Linear(inputs, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


def loss_of(model, rows=8):
    x = torch.randn(rows, 4)
    return nn.functional.mse_loss(model(x), x[:, :1])


def train_step(model, optimizer):
    optimizer.zero_grad()
    loss = loss_of(model)
    loss.backward()
    optimizer.step()
    return loss.item()


def sgd(model, lr=0.05, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **options)


def validate(model):
    model.eval()
    with torch.no_grad():
        return loss_of(model).item()
