"""A small classifier with its training loop, for tests of what happens between the steps."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.support.models import mlp, sgd

FEATURES, CLASSES, ROWS = 12, 3, 16


def draw(rows=ROWS):
    x = torch.randn(rows, FEATURES)
    return x, x[:, :CLASSES].argmax(1)


def batches(count=4, rows=ROWS):
    return [draw(rows) for _ in range(count)]


def loader(count=4, **options):
    return DataLoader(TensorDataset(*draw(count * ROWS)), ROWS, **options)


def classifier(*middle):
    return mlp(FEATURES, CLASSES, *middle)


def cross_entropy(*args, **options):
    """Looks the function up at each call, since the probe wraps it after this module is read."""
    return F.cross_entropy(*args, **options)


class Training:
    def __init__(self, model=None, data=None, loss=cross_entropy):
        self.model = classifier() if model is None else model
        self.optimizer, self.data, self.loss = sgd(self.model), data, loss

    def step(self, x, y):
        self.optimizer.zero_grad()
        self.loss(self.model(x), y).backward()
        self.optimizer.step()

    def epoch(self):
        self.model.train()
        for x, y in self.data or batches():
            self.step(x, y)

    def epochs(self, count, then):
        for _ in range(count):
            self.epoch()
            then(self.model)


@torch.no_grad()
def score(model, data, loss=cross_entropy):
    return [loss(model(x), y).item() for x, y in data]


@torch.no_grad()
def accuracy(model, data):
    return [(model(x).argmax(1) == y).float().mean().item() for x, y in data]


def line_of(finding):
    with open(finding.file) as source:
        return source.readlines()[finding.line - 1].strip()
