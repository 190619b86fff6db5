"""`engine.compare`, under plain python and under the probe."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn, optim

import engine
from engine.probe.checks.twins.distance import CHUNK_ELEMENTS
from engine.records.commands import Go
from engine.records.run import Paused
from engine.records.updates import Twin
from tests.support.optimizers import UPDATE_CHECKS, backward, make_model
from tests.support.watching import watching

ONES = torch.ones(3)


def stepped(lr):
    model = make_model()
    optimizer = optim.Adam(model.parameters(), lr=lr)
    for _ in range(2):
        backward(model)
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (ONES, ONES + 5e-6),
        (ONES.bfloat16(), ONES + 0.003),
        (torch.tensor([-math.inf, 0]), torch.tensor([-math.inf, 0])),
        (torch.empty(0), torch.empty(0)),
        (torch.eye(3).to_sparse(), torch.eye(3)),
        (ONES * 1j, ONES * 1j),
        (ONES > 0, ONES > 0),
        ({"a": [ONES, None], "b": "text"}, {"b": "text", "a": (ONES, None)}),
        (np.ones(3), ONES),
        (0.1, torch.tensor(0.1)),
        (make_model(), make_model().state_dict()),
        (make_model(), nn.ModuleDict({"module": make_model()})),
        (nn.Sequential(nn.Identity(), *make_model()), make_model()),
        (list(make_model().parameters()), list(make_model().parameters())),
    ],
)
def test_twins_that_agree(actual, expected):
    with watching(checks=UPDATE_CHECKS) as run:
        engine.compare("pair", actual, expected)
    assert [twin.within for twin in run.of(Twin)] == [True]
    engine.compare("pair", actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "text"),
    [
        (ONES, ONES + 1e-4, "the tensor is 0.0001 from its twin"),
        (ONES.double(), ONES.double() + 1e-6, "1e-06 from its twin"),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1]), "is 1 from its twin"),
        (ONES, ONES * math.nan, "holds NaN"),
        (ONES, ONES * math.inf, "inf from its twin"),
        (ONES, ONES[:, None], "has shape [3] against [3, 1]"),
        ({"a": ONES}, {"a": ONES, "b": ONES}, "b is missing from the first"),
        ([ONES, ONES], [ONES, None], "[1] is a value against None"),
        (make_model(), make_model(seed=1), "from its twin"),
    ],
)
def test_twins_that_differ(actual, expected, text):
    with watching(checks=UPDATE_CHECKS) as run:
        engine.compare("pair", actual, expected)
    (finding,) = run.findings
    assert (finding.rule, finding.severity) == ("twin-mismatch", "error")
    assert text in finding.message
    with pytest.raises(AssertionError) as failure:
        engine.compare("pair", actual, expected)
    assert text in str(failure.value)


@pytest.mark.parametrize("lagged", [False, True])
def test_the_first_step_and_tensor_that_parted(lagged):
    with watching(checks=UPDATE_CHECKS, lagged=lagged, await_verdicts=True, go=Go()) as run:
        model = make_model()
        optimizer = optim.SGD(model.parameters())
        for step in range(6):
            backward(model)
            optimizer.step()
            twin = copy.deepcopy(model)
            twin[2].bias.data[1] += 0.25 * (step >= 3)
            engine.compare("copy", model, twin)
    (finding,) = run.findings
    assert (finding.step, finding.count, finding.subjects) == (3, 3, ["2.bias"])
    assert finding.file == __file__ and run.names.param(finding.params[0]) == "2.bias"
    assert [pause.step for pause in run.of(Paused)] == [3]
    last, size = run.of(Twin)[-1], abs(twin[2].bias[1].item())
    assert (last.max_abs_diff, last.max_rel_diff) == pytest.approx((0.25, 0.25 / size))
    assert last.tolerance == pytest.approx(1e-6 + 1e-5 * size)
    assert (last.tensors, last.tensors_off, last.worst[0].name) == (4, 1, "2.bias")


def test_optimizer_state_is_named_after_its_parameter():
    with watching(checks=UPDATE_CHECKS) as run:
        (_, first), (_, same), (_, other) = kept = stepped(0.01), stepped(0.01), stepped(0.1)
        engine.compare("same", first, same)
        engine.compare("other", first, other)
    (finding,) = run.findings
    assert '"other"' in finding.message and "0.weight.exp_avg" in finding.subjects
    engine.compare("fresh", *(optim.Adam(model.parameters()) for model, _ in kept[:2]))


def test_buffers_are_compared():
    first, second = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    second(torch.randn(4, 2))
    with pytest.raises(AssertionError, match="running_mean"):
        engine.compare("norms", first, second)


def test_given_tolerances_win():
    engine.compare("loose", ONES, ONES + 0.1, atol=0.2)
    with pytest.raises(AssertionError):
        engine.compare("exact", ONES, ONES + 1e-6, rtol=0, atol=0)


def test_a_large_tensor_is_compared_in_full():
    other = torch.zeros(2 * CHUNK_ELEMENTS + 100)
    other[[3, -1]] = torch.tensor([1.0, 2.0])
    with pytest.raises(AssertionError, match="is 2 from its twin"):
        engine.compare("large", torch.zeros_like(other), other)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "text"),
    [
        ((ONES, ONES, ONES), {}, TypeError, "a name first"),
        (("x", make_model(), ONES), {}, TypeError, "not Sequential and Tensor"),
        (("x", ONES, ONES), {"rtol": -1}, ValueError, "rtol must be 0 or more"),
        (("x", [], []), {}, ValueError, "holds no tensors"),
        (("x", ONES.to("meta"), ONES), {}, ValueError, "meta device"),
    ],
)
def test_wrong_calls_say_why(arguments, options, error, text):
    with pytest.raises(error, match=text):
        engine.compare(*arguments, **options)
