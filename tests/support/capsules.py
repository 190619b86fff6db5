"""Runs a script that goes bad, and replays its capsule, both in this process."""

import linecache
import textwrap

from engine.probe.checks.non_finite.check import NonFiniteCheck
from engine.probe.checks.scaled_clip import ScaledClipCheck
from engine.probe.checks.spikes.check import SpikesCheck
from engine.records.capsules import Capsule, Replayed
from tests.support.watching import run_script

CHECKS = NonFiniteCheck, SpikesCheck, ScaledClipCheck  # those that can make a capsule due
START = """\
import math, random, sys
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
def network(outputs=1):
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, outputs)
    return nn.Sequential(*layers)
model = network()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
"""


class Script:
    def __init__(self, folder, source):
        self.path, self.folder = folder / "train.py", folder / "state" / "capsules"
        self.path.write_text(START + textwrap.dedent(source))

    def line_of(self, text):
        lines = self.path.read_text().splitlines()
        return next(number for number, line in enumerate(lines, 1) if text in line)

    def edit(self, old, new):
        source = self.path.read_text()
        assert old in source
        self.path.write_text(source.replace(old, new))
        linecache.clearcache()

    def run(self, **options):
        options |= {"capsule_folder": str(self.folder), "checks": CHECKS}
        self.original = run_script(self.path, **options)
        self.capsules = self.original.of(Capsule)
        self.errors = [capsule for capsule in self.capsules if capsule.cause == "error"]
        return self

    def replay(self, capsule=None, **options):
        """Returns the outcome, and leaves the run in `replayed`."""
        capsule = capsule or self.errors[0]
        assert capsule.kind == "full", capsule
        options |= {"replay": capsule.path, "trace_step": capsule.step}
        self.replayed = run_script(self.path, **options)
        (outcome,) = self.replayed.of(Replayed)
        return outcome
