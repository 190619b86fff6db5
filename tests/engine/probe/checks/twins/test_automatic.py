"""Tracks that start from equal weights are paired with no edit."""

import pytest
import torch
from torch import nn, optim

from engine.probe.checks.twins.automatic import FOLLOWED_STEPS, MAX_FOLLOWED, MAX_PAIRS
from engine.records.updates import Twin
from tests.support.optimizers import UPDATE_CHECKS
from tests.support.watching import watching


def trainer(lr, seed=0):
    """Each step moves every weight by exactly `lr`."""
    torch.manual_seed(seed)
    model = nn.Linear(40, 10)
    optimizer = optim.SGD(model.parameters(), lr=lr)

    def step():
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()

    return step


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize("order", ["abababab", "aaaabbbb", "abbbbaaa"])
def test_distance_by_track_step_in_any_order(order, lagged):
    with watching(checks=UPDATE_CHECKS, lagged=lagged) as run:
        steps = {"a": trainer(0.1), "b": trainer(0.3)}
        for which in order:
            steps[which]()
    twins = run.of(Twin)
    assert [twin.track_step for twin in twins] == [0, 1, 2, 3]
    assert [twin.max_abs_diff for twin in twins] == pytest.approx([0.2, 0.4, 0.6, 0.8], rel=1e-5)
    assert not any(twin.declared for twin in twins) and not run.findings


def test_different_starts_are_not_paired():
    with watching(checks=UPDATE_CHECKS) as run:
        trainer(0.1)()
        trainer(0.1, seed=1)()
    assert not run.of(Twin)


def test_equal_constants_within_one_model_are_not_paired():
    with watching(checks=UPDATE_CHECKS) as run:
        model = nn.Sequential(nn.LayerNorm(4), nn.LayerNorm(4))
        optimizers = [optim.SGD(layer.parameters()) for layer in model]
        model(torch.randn(2, 4)).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    assert not run.of(Twin)


def test_only_the_first_steps_are_followed():
    with watching(checks=UPDATE_CHECKS) as run:
        for step in [trainer(0.1), trainer(0.2)] * (FOLLOWED_STEPS + 3):
            step()
    assert len(run.of(Twin)) == FOLLOWED_STEPS


def test_a_sweep_charts_only_its_first_pairs():
    with watching(checks=UPDATE_CHECKS) as run:
        for trial in range(MAX_PAIRS + 5):
            trainer(0.1 * trial)()
    assert len({twin.name for twin in run.of(Twin)}) == MAX_PAIRS
    assert f"first {MAX_PAIRS} pairs" in run.unchecked[0]


@pytest.mark.parametrize(("tracks", "twins"), [(MAX_FOLLOWED - 1, 1), (MAX_FOLLOWED, 0)])
def test_the_track_that_has_waited_longest_is_forgotten(tracks, twins):
    with watching(checks=UPDATE_CHECKS) as run:
        for seed in [*range(tracks), 0]:
            trainer(0.1, seed)()
    assert len(run.of(Twin)) == twins
