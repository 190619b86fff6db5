"""A check can ask to see the layers within one call of a model."""

import contextlib

import torch
from torch import nn

from engine.probe.training.check import Check
from tests.support.watching import watching


def looking(seen, turns):
    class Looking(Check):
        name = "looking"

        def forward_began(self, call):
            if turns.pop(0):
                self.context.look_inside()

        def layer_began(self, call):
            seen.append((type(call.module).__name__, call.depth))

        def layer_ended(self, call, output):
            seen.append(tuple(output.shape))

    return Looking


def test_layers_are_seen_only_in_the_calls_and_by_the_checks_that_ask():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 3)), nn.Tanh())
    seen, unseen = [], []
    with watching(checks=[looking(seen, [False, True, False]), looking(unseen, [False] * 3)]):
        for _ in range(3):
            model(torch.ones(1, 2))
    began = [("Sequential", 0), ("Sequential", 1), ("Linear", 2)]
    assert seen == [*began, (1, 3), (1, 3), ("Tanh", 1), (1, 3), (1, 3)]
    assert unseen == []


def test_a_layer_that_raises_leaves_the_depth_as_it_was():
    class Forgiving(nn.Sequential):
        def forward(self, x):
            with contextlib.suppress(RuntimeError):
                self[0](x)
            return self[1](x)

    seen = []
    with watching(checks=[looking(seen, [True])]):
        Forgiving(nn.Linear(5, 1), nn.Tanh())(torch.ones(1, 2))
    assert seen == [("Forgiving", 0), ("Linear", 1), ("Tanh", 1), (1, 2), (1, 2)]
