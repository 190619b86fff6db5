"""Trains a tiny model under the checks of the loss alone."""

import inspect

import torch

from engine.probe.checks.losses.accumulation import UnevenAccumulationCheck
from engine.probe.checks.losses.broadcast import LossBroadcastCheck
from engine.probe.checks.losses.classes import OneClassCheck
from engine.probe.checks.losses.inputs import LossInputCheck
from engine.probe.checks.losses.tokens import TokenLabelsCheck
from tests.support.watching import watching

CHECKS = (
    LossInputCheck,
    LossBroadcastCheck,
    OneClassCheck,
    TokenLabelsCheck,
    UnevenAccumulationCheck,
)


def train(model, loss_at, steps, microbatches=1, after=None, **options):
    """`loss_at` gets the number of the backward, and `after` that of the step."""
    with watching(checks=CHECKS, **options) as run:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for step in range(steps):
            optimizer.zero_grad()
            for microbatch in range(microbatches):
                loss_at(step * microbatches + microbatch).backward()
            optimizer.step()
            if after:
                with torch.no_grad():
                    after(step)
    return run


def line_with(text, code):
    lines, first = inspect.getsourcelines(code)
    return first + next(at for at, line in enumerate(lines) if text in line)
