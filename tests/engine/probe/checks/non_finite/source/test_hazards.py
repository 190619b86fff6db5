"""Which guards in the source really keep an op from making a NaN."""

import ast

import pytest

from engine.probe.checks.non_finite.source.hazards import hazard, is_guarded
from tests.support.origins import run

TWO_SUSPECTS = """\
import torch


def prepare(y, count):
    scaled = y / count
    return torch.log(scaled + 1e-8)


model = torch.nn.Linear(2, 1)
x, y = torch.ones(4, 2), torch.tensor([[1.0], [-2.0], [3.0], [4.0]])
target = prepare(y, x.sum())
(model(x) - target).square().mean().backward()
"""


def guarded(source):
    return is_guarded(hazard(ast.parse(source, mode="eval").body))


@pytest.mark.parametrize(
    "source",
    [
        "torch.log(x + 1e-8)",
        "(x + eps).log()",
        "torch.sqrt(1e-8 + x.mean())",
        "torch.log(x.abs() - y + 1e-8)",
        "torch.log(x * y + 1e-8)",
        "torch.log(x**3 + 1e-8)",
        "y / x.max()",
    ],
)
def test_an_operand_that_may_be_negative_or_zero_is_not_safe(source):
    assert not guarded(source)


@pytest.mark.parametrize(
    "source",
    [
        "torch.log(x.abs() + 1e-8)",
        "torch.log(x.softmax(-1) + self.eps)",
        "torch.sqrt(x.pow(2).mean() + 1e-8)",
        "(x * x + 1e-8).sqrt()",
        "torch.log(x.clamp_min(1e-8))",
        "y / (x + 1e-8)",
        "y / torch.sqrt(x + 1e-8)",
    ],
)
def test_an_operand_that_is_kept_positive_is_safe(source):
    assert guarded(source)


def test_a_healthy_line_is_not_blamed_for_the_log_of_a_negative_number(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(TWO_SUSPECTS)
    (finding,) = run(script).findings
    assert (finding.op, finding.line) in [("log", 6), (None, 12)]  # the log, or its use


def test_the_root_of_a_sum_of_squares_is_no_suspect_outside_the_graph(tmp_path):
    script = tmp_path / "train.py"
    source = TWO_SUSPECTS.replace("y / count", "y * (y * y).sum().sqrt()")
    script.write_text(source)
    (finding,) = run(script).findings
    assert (finding.op, finding.line, finding.certainty) == ("log", 6, "inferred")
