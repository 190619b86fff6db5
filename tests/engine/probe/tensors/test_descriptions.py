"""Tensors are read for NaN and Inf a piece at a time."""

import math

import pytest
import torch

from engine.probe.control.inspection import view_tensor
from engine.probe.tensors import non_finite
from engine.probe.tensors.non_finite import Level, bad_rows, level, same_places, summarize
from tests.support.memory import Temporaries


def spoilt(*shape):
    """Not contiguous, and with bad values all over."""
    tensor = torch.randn(*reversed(shape), 2)[..., 0].permute(*reversed(range(len(shape))))
    draws = torch.rand(shape)
    for index, value in enumerate([math.nan, math.inf, -math.inf, 0.0]):
        tensor[(draws * 150).long() == index] = value
    return tensor


@pytest.mark.parametrize("limit", [7, 64, 10_000])
@pytest.mark.parametrize("shape", [(900,), (90, 10), (3, 300), (5, 4, 45)])
def test_the_figures_do_not_depend_on_the_cuts(monkeypatch, shape, limit):
    monkeypatch.setattr(non_finite, "PIECE_ELEMENTS", limit)
    tensor = spoilt(*shape)
    summary, finite = summarize(tensor), tensor.isfinite()
    masks = tensor.isnan(), tensor.isposinf(), tensor.isneginf(), tensor < 0, tensor == 0
    counts = summary.nans, summary.positive_infs, summary.negative_infs
    assert [*counts, summary.negatives, summary.zeros] == [mask.sum() for mask in masks]
    assert (summary.low, summary.high) == tuple(tensor[finite].aminmax())
    assert [bad.index for bad in summary.first_bad] == (~finite).nonzero()[:4].tolist()
    assert str([bad.value for bad in summary.first_bad]) == str(tensor[~finite][:4].tolist())
    rows = (~finite).nonzero()[:, 0].unique().tolist()
    assert (summary.bad_rows, summary.bad_row_count) == (rows[:8], len(rows))
    assert bad_rows(tensor).nonzero().flatten().tolist() == rows
    assert level(tensor) == Level.NAN and same_places(tensor, tensor.flatten())
    assert not same_places(tensor, tensor.flatten().roll(1))


def test_tensors_with_no_finite_value():
    assert summarize(torch.empty(0, 3)).low is None
    scalar = summarize(torch.tensor(math.inf))
    assert (scalar.low, scalar.first_bad[0].index, scalar.bad_rows) == (None, [], [])


@pytest.mark.parametrize(
    "describe",
    [summarize, level, bad_rows, lambda t: same_places(t, t), lambda t: view_tensor("logits", t)],
)
def test_large_logits_are_not_copied(describe):
    logits = torch.full((1, 1, 50_000), math.nan).expand(4, 100, -1)  # as if 80 MB
    with Temporaries(logits) as seen:
        describe(logits)
    assert 0 < seen.largest_bytes <= 8 * non_finite.PIECE_ELEMENTS
