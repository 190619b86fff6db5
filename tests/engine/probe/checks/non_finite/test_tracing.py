"""`--trace-step` keeps out of the script's way."""

import sys
import traceback
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from engine.records.autograd import NonFinite
from tests.support.roots import ROOT_LINE, batches, positive_model, train
from tests.support.watching import watching


@pytest.mark.parametrize("trace_step", [None, 0])
@pytest.mark.parametrize("value", [-1.0, 0.0])
def test_a_debugger_keeps_its_place(trace_step, value):
    def debugger(*_):
        return None

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        with watching(trace_step=trace_step) as run:
            train(positive_model(), batches(3, 0, value))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    (finding,) = run.findings
    assert finding.line == ROOT_LINE


def test_only_the_given_step_is_traced():
    modes = []

    def loss_of(h):
        modes.append(torch._C._len_torch_dispatch_stack())
        return h.sum()

    with watching(trace_step=2):
        train(positive_model(), torch.ones(5, 3, 2), loss_of)
    assert modes == [0, 0, 1, 0, 0]


def test_a_traced_step_lives_with_the_scripts_own_mode():
    def flops():
        with FlopCounterMode(display=False) as counter:
            train(positive_model(), torch.ones(2, 3, 2))
        return counter.get_total_flops()

    with watching(trace_step=2):
        counted = flops(), flops()
    assert counted == (flops(), flops())
    assert torch._C._len_torch_dispatch_stack() == 0


def test_an_error_in_a_traced_step_has_no_frame_of_ours():
    with watching(trace_step=0), pytest.raises(RuntimeError) as raised:
        torch.ones(2) @ torch.ones(3)
    assert [frame.filename for frame in traceback.extract_tb(raised.tb)] == [__file__]


def test_a_step_that_never_comes_is_said_to_be_untraced():
    with watching(trace_step=50) as run:
        train(positive_model(), torch.ones(2, 3, 2))
    assert any("--trace-step 50" in text for text in run.unchecked)


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm1d, partial(nn.InstanceNorm1d, track_running_stats=True)]
)
@pytest.mark.parametrize("stale", [False, True], ids=["fresh", "spoilt earlier"])
def test_an_overflow_is_followed_through_running_statistics(norm, stale):
    """The op writes NaN into them, and in training its output does not depend on them."""
    stem, layer = nn.Conv1d(2, 2, 1), norm(2)
    layer.running_mean.fill_(torch.nan if stale else 0.0)
    with watching(trace_step=0) as run:
        grown = (stem(torch.ones(3, 2, 4)).abs() + 100).exp()
        layer(grown).sum().backward()
    (cause,) = [record for record in run.of(NonFinite) if record.reached == "loss"]
    assert (cause.op, cause.phase, cause.certainty) == ("exp", "forward", "exact")


def test_the_zeros_without_memory_of_a_double_backward_are_not_read():
    with watching(trace_step=0) as run:
        weight = nn.Parameter(torch.ones(4))
        (slope,) = torch.autograd.grad(weight.abs().square().sum(), weight, create_graph=True)
        (slope - 3).sqrt().sum().backward()
    assert [(finding.op, finding.certainty) for finding in run.findings] == [("sqrt", "exact")]
