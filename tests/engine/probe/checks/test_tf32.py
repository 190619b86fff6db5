"""Twins and gradient checks allow for TF32 where it is on, and only there."""

from pathlib import Path

import pytest
import torch

import engine
from engine.probe.tensors.precision import product_format
from tests.support.tf32 import precision, tf32
from tests.support.watching import run_script, watching

SCENARIOS = Path(engine.__file__).parent.parent / "scenarios"


def test_each_device_has_settings_of_its_own():
    cpu, cuda = [torch.device("cpu")], [torch.device("cuda")]
    assert (product_format(cpu), product_format(cuda)) == ("", "tf32")  # cuDNN's default
    assert product_format(cuda, ["matmul"]) == product_format([torch.device("mps")]) == ""
    with precision(torch.backends.cuda.matmul, "tf32"):
        assert (product_format(cpu), product_format(cuda, ["matmul"])) == ("", "tf32")
    with precision(torch.backends.mkldnn.conv, "bf16"):
        assert product_format(cpu + cuda) == "bf16"


@pytest.mark.parametrize("convolves", [False, True])
def test_the_setting_for_convolutions_counts_only_where_there_are_some(convolves):
    model = torch.nn.Conv1d(2, 2, 1) if convolves else torch.nn.Linear(2, 2)
    with watching() as run, precision(torch.backends.mkldnn.conv, "tf32"):
        loss = model(torch.ones(2, 2)).square().sum()
        loss.backward()
        engine.compare("losses", loss * 1.001, loss)
    assert run.rules == ([] if convolves else ["twin-mismatch"])


def compared(declared=True, factor=1.0, **tolerances):
    a, b, c = torch.randn(3, 64, 64)
    with watching() as run, tf32(declared):
        engine.compare("either order", factor * (a @ b) @ c, a @ (b @ c), **tolerances)
    return run.findings


def test_twins_may_differ_by_its_rounding_and_no_more():
    assert compared() == []
    assert [finding.rule for finding in compared(declared=False)] == ["twin-mismatch"]
    assert [finding.rule for finding in compared(factor=1.02)] == ["twin-mismatch"]


def test_tolerances_that_are_given_stand_and_the_finding_says_why():
    (finding,) = compared(rtol=1e-4, atol=1e-6)
    assert "TF32" in finding.evidence[-1]


def test_neither_a_mask_nor_float64_gets_slack():
    with tf32():
        with pytest.raises(AssertionError, match="parted"):
            engine.compare("scores", torch.tensor([1.0, -1e9]), torch.tensor([2.0, -1e9]))
        with pytest.raises(AssertionError, match="parted"):
            engine.compare("doubles", torch.ones(2).double() + 1e-5, torch.ones(2).double())


@pytest.mark.parametrize(
    ("scenario", "args", "parts"),
    [
        ("fused_gelu", [], False),
        ("fused_gelu", ["--fault", "derivative"], True),
        ("param_groups", ["--steps", "2", "--dtype", "bf16"], False),
        (
            "param_groups",
            ["--fault", "half-accumulate", "--dtype", "bf16", "--microbatches", "3"],
            True,
        ),
    ],
)
def test_the_scenarios(scenario, args, parts):
    with tf32():
        run = run_script(SCENARIOS / f"{scenario}.py", *args)
    assert "twin-mismatch" in run.rules if parts else run.findings == []


def layer(factor, takes_float64):
    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            assert takes_float64 or x.dtype == torch.float32
            ctx.save_for_backward(x.float(), weight.float())
            return (x.float() @ weight.float()).tanh().to(x.dtype)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            inner = factor * grad.float() * (1 - (x @ weight).tanh() ** 2)
            return (inner @ weight.T).to(grad.dtype), (x.T @ inner).to(grad.dtype)

    return Layer


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("takes_float64", [False, True])
@pytest.mark.parametrize("size", [2, 24])
def test_a_backward_that_multiplies_in_it(size, takes_float64):
    x, weight = torch.randn(size, size), torch.randn(size, size) / size**0.5
    with tf32():
        engine.gradcheck(layer(1.0, takes_float64), x, weight)
        with pytest.raises(AssertionError, match="disagrees"):
            engine.gradcheck(layer(2.0, takes_float64), x, weight)


def test_a_backward_that_stays_in_float64_is_checked_as_sharply_as_ever():
    class Gram(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x @ x.T

        @staticmethod
        def backward(ctx, grad):
            return 1.005 * (grad + grad.T) @ ctx.saved_tensors[0]

    with tf32(), pytest.raises(AssertionError, match="disagrees"):
        engine.gradcheck(Gram, torch.randn(4, 3))
