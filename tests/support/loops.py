"""Builds small training scripts from parts, and runs them with values at once and late."""

import textwrap

import pytest

from tests.support import origins

each_lag = pytest.mark.parametrize("lagged", [False, True], ids=["at once", "late"])

START = """\
import copy
import math
import sys

import torch
import torch.nn.functional as F
from torch import nn

FAULTY = "--fixed" not in sys.argv
NAN, INF = math.nan, math.inf
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def batch(is_bad=False):
    x = torch.rand(6, 4) + 1
    x[2, 0] = -1 if is_bad and FAULTY else 1
    return x, x[:, :1].clone()


def update(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(steps):
    for _ in range(steps):
        x, y = batch()
        update(F.mse_loss(model(x), y))


"""


class Script:
    """`START`, then `body`. The line that is to blame ends in `# origin`."""

    def __init__(self, folder, body):
        text = START + textwrap.dedent(body)
        self.path = folder / "train.py"
        self.path.write_text(text)
        lines = enumerate(text.splitlines(), 1)
        self.origin = next((number for number, line in lines if line.endswith("# origin")), None)

    def run(self, *args, **options):
        return origins.run(self.path, *args, **options)

    def only_finding(self, **options):
        """The healthy twin must be quiet."""
        fixed = self.run("--fixed", **options)
        assert (fixed.error, fixed.findings) == (None, [])
        faulty = self.run(**options)
        (finding,) = faulty.findings
        assert faulty.error is None or finding.severity == "error"
        return finding
