"""What is done in another way on some release of Python or torch gives the same on each."""

import sys
import traceback

import pytest
import torch

from engine.probe.compat import nodes
from engine.probe.compat.tracebacks import hide_own_frame
from engine.probe.tensors.precision import product_format


class Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x[:1].half(), x[1:].double()


OPS = {
    "a number": lambda x: [x.sum()],
    "many dimensions": lambda x: [x.view(1, 2, 1, 2, 1, 3, 1)],
    "many outputs": lambda x: x.unbind(),
    "no elements": lambda x: [x[:0]],
    "bfloat16": lambda x: [x.bfloat16()],
    "complex": lambda x: [x * 1j],
    "a custom Function": Halves.apply,
}


@pytest.mark.parametrize("op", OPS)
def test_a_node_knows_its_outputs(op):
    results = OPS[op](torch.ones(4, 3, requires_grad=True))
    found = [nodes.output_like(nodes.edge_of(result)) for result in results]
    assert found == [(list(result.shape), result.dtype) for result in results]


def test_tf32_is_seen_with_the_settings_of_this_release():
    cuda = [torch.device("cuda")]
    assert (product_format(cuda, ["conv"]), product_format(cuda, ["matmul"])) == ("tf32", "")


def test_a_wrapper_leaves_no_frame_and_no_reference():
    def fail():
        raise ValueError

    def wrapper():
        try:
            fail()
        except ValueError as error:
            hide_own_frame(error)
            raise

    def caught(function):
        try:
            function()
        except ValueError as error:
            return error

    wrapped, plain = caught(wrapper), caught(fail)
    assert [entry.name for entry in traceback.extract_tb(wrapped.__traceback__)] == [
        "caught",
        "fail",
    ]
    assert sys.getrefcount(wrapped) == sys.getrefcount(plain)
