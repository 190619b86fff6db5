"""Values recovered from a graph are compared with those that the forward pass really gave."""

import pytest
import torch
from torch.nn import functional as F

from engine.probe.checks.non_finite.recompute import Recomputation
from engine.probe.compat import nodes
from engine.probe.compat.modes import unobserved
from engine.probe.tensors.non_finite import summarize

INDEX = torch.tensor([2, 0, 2, 1])
OPS = {
    "views": lambda x: x.T.reshape(2, 12)[:, 1::2].unsqueeze(0).permute(2, 0, 1),
    "split": lambda x: torch.cat(x.split([2, 4], dim=-1)[::-1], dim=1),
    "stack": lambda x: torch.stack([x, -x]).sum(-1, keepdim=True),
    "index": lambda x: x[INDEX][x[INDEX] > 0],
    "gather": lambda x: x.gather(1, INDEX[:, None]).mean(0),
    "max": lambda x: x.max(dim=1).values,
    "linear": lambda x: F.linear(x, x, x[:, 0]),
    "convolution": lambda x: F.conv1d(x[None], x[:2, :4, None], x[0, :2], padding=1),
    "pooling": lambda x: F.avg_pool2d(F.max_pool2d(x[None], 2), 1),
    "activations": lambda x: F.gelu(F.leaky_relu(F.silu(x))),
    "layer norm": lambda x: F.layer_norm(x, (6,), x[0], x[1]),
    "batch norm": lambda x: F.batch_norm(x, torch.zeros(6), torch.ones(6), training=True),
    "group norm": lambda x: F.group_norm(x[..., None], 2),
    "dropout": lambda x: F.dropout(x, 0.5),
    "numbers": lambda x: (x * 0.5 / 3) ** 2,
    "where": lambda x: torch.where(x > 0, x, x * x).clamp(-0.5, 0.5),
    "cast": lambda x: x.half().float(),
    "variance": lambda x: x.var(-1, correction=0),
    "cross entropy": lambda x: F.cross_entropy(x, INDEX, ignore_index=-100),
    "smooth l1": lambda x: F.smooth_l1_loss(x, torch.ones(4, 6), beta=0.3),
    "bce": lambda x: F.binary_cross_entropy_with_logits(x, torch.rand(4, 6)),
}


@unobserved
def recovered(output):
    return Recomputation([output.grad_fn]).value(nodes.edge_of(output))


@pytest.mark.parametrize("name", OPS)
def test_an_op_is_recovered_exactly(name):
    output = OPS[name](torch.randn(4, 6, requires_grad=True))
    value = recovered(output)
    assert not value.guesses
    torch.testing.assert_close(value.tensor, output.detach())


@pytest.mark.parametrize(
    "op", [lambda x: x + 3, lambda x: 1 - x, lambda x: x.masked_fill(x > 0, 9)]
)
def test_a_constant_that_the_graph_dropped_makes_the_value_a_guess(op):
    output = op(torch.randn(4, 6, requires_grad=True))
    assert recovered(output).guesses == (output.grad_fn,)


def test_a_graph_deeper_than_pythons_stack():
    output = torch.ones(2, requires_grad=True)
    for _ in range(3000):
        output = output * 1.0
    assert recovered(output).tensor.tolist() == [1.0, 1.0]


def test_a_weight_whose_memory_was_freed_is_not_read():
    weight = torch.ones(4, requires_grad=True)
    output = weight * weight
    weight.untyped_storage().resize_(0)
    assert recovered(output) is None


def test_a_summary_counts_and_locates():
    summary = summarize(torch.tensor([[1.0, -2.0], [0.0, torch.nan], [torch.inf, -torch.inf]]))
    assert (summary.nans, summary.positive_infs, summary.negative_infs) == (1, 1, 1)
    assert (summary.low, summary.high, summary.bad_rows) == (-2.0, 1.0, [1, 2])
    assert [bad.index for bad in summary.first_bad] == [[1, 1], [2, 0], [2, 1]]
