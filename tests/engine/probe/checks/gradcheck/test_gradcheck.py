import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable

import engine
from engine.probe.checks.gradcheck import flag, isolation
from engine.records.autograd import GradientChecked
from tests.support.corpus import CORPUS
from tests.support.watching import run_plain, run_script, watching

SCENARIO = Path(engine.__file__).parent.parent / "scenarios" / "fused_gelu.py"


def function(forward, slope, decorate=lambda backward: backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        @decorate
        def backward(ctx, grad):
            return slope(ctx.saved_tensors[0], grad)

    return Custom.apply


def sine(x, grad):
    return grad * x.cos()


RIGHT = {
    "smooth": (torch.sin, sine),
    "on a kink": (torch.relu, lambda x, grad: grad * (x > 0)),
    "float32 inside": (lambda x: x.float().sin().to(x.dtype), sine),
    "float32 only": (lambda x: x @ torch.eye(x.shape[1]), lambda x, grad: grad),
    "large offset": (lambda x: x + 1e6, lambda x, grad: grad),
    "reduction": (lambda x: x.logsumexp(1), lambda x, grad: grad[:, None] * x.softmax(1)),
    "tiny values": (lambda x: (x * x + 1e-9).log(), lambda x, grad: grad * 2 * x / (x * x + 1e-9)),
}
WRONG = {
    "grad_output is 1": (torch.sin, lambda x, grad: x.cos()),
    "are equal": (torch.sin, lambda x, grad: grad[0, 0] * x.cos()),
    "sign is reversed": (torch.clone, lambda x, grad: -grad),
    "straight-through": (torch.round, lambda x, grad: grad),
    "no gradient": (torch.sin, lambda x, grad: None),
    "slope of": (torch.sin, lambda x, grad: 1.002 * sine(x, grad)),
    "raised": (torch.sin, lambda x, grad: grad.sum(0)[:2]),
}


def inputs(size=5):
    x = torch.randn(size, 7)
    x[0, :3] = 0
    return x.requires_grad_()


@pytest.fixture(params=["forked", "in process"])
def either_isolation(request, monkeypatch):
    if request.param == "in process":
        monkeypatch.setattr(flag, "isolated", isolation.in_process)


@pytest.mark.parametrize("size", [5, 2000])
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_backward_passes(name, size):
    with watching() as run:
        engine.gradcheck(function(*RIGHT[name]), inputs(size))
    assert run.findings == run.backwards == []
    assert [record.passed for record in run.of(GradientChecked)] == [True]


@pytest.mark.parametrize("text", WRONG)
def test_a_wrong_backward_raises_under_plain_python_and_says_how(text):
    with pytest.raises(AssertionError, match=text):
        engine.gradcheck(function(*WRONG[text]), inputs())


def test_a_wrong_second_derivative_is_an_error():
    with watching() as run:
        engine.gradcheck(function(torch.sin, lambda x, grad: grad * x.detach().cos()), inputs())
    (finding,) = run.findings
    assert (finding.severity, finding.message) == (
        "error",
        "The second derivative of Custom is wrong for x.",
    )


def test_once_differentiable_is_first_order_only_and_not_wrong():
    with watching() as run:
        engine.gradcheck(function(torch.sin, sine, once_differentiable), inputs())
    assert run.findings == []
    assert run.unchecked == ["the second derivative of Custom, which is first-order only"]


def test_a_function_that_does_not_repeat_is_not_passed_in_silence():
    noise = random.Random(0)
    with pytest.warns(UserWarning, match="different outputs"):
        engine.gradcheck(function(lambda x: x * noise.random(), sine), inputs())


def test_bad_arguments_get_a_clear_error():
    with pytest.raises(TypeError, match="a function first"):
        engine.gradcheck(inputs(), inputs())
    with pytest.raises(ValueError, match="floating-point"):
        engine.gradcheck(torch.sin, torch.arange(3))


@pytest.mark.usefixtures("either_isolation")
@pytest.mark.parametrize(
    ("name", "subject", "argument"),
    [
        ("loss_function_ignores_grad_output", "LogCoshLoss", "prediction"),
        ("fused_loss_uses_first_token_weight", "FusedHeadLoss", "hidden, weight"),
    ],
)
def test_the_flag_warns_with_the_class_and_the_input(name, subject, argument):
    script = CORPUS / "faults" / f"{name}.py"
    (finding,) = run_script(script, gradcheck=True).findings
    assert (finding.severity, finding.step, finding.subjects) == ("warning", 0, [subject])
    assert finding.message.endswith(f"for {argument}.")
    assert run_script(script, "--fixed", gradcheck=True).findings == []


def test_without_the_flag_nothing_is_checked():
    run = run_script(CORPUS / "faults" / "loss_function_ignores_grad_output.py")
    assert run.of(GradientChecked) == []


@pytest.mark.usefixtures("either_isolation")
def test_the_flag_changes_neither_results_nor_random_numbers():
    script = CORPUS / "healthy" / "custom_functions_correct.py"
    run = run_script(script, gradcheck=True)
    assert [record.passed for record in run.of(GradientChecked)] == [True, True]
    assert run.stdout.splitlines()[-1] == run_plain(script).splitlines()[-1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the process is then not forked")
def test_a_forked_check_leaves_no_side_effect():
    def calls_made():
        calls, layer = [], nn.Linear(7, 7)
        function(lambda x: calls.append(1) or x.sin(), sine)(layer(inputs())).sum().backward()
        return len(calls)

    with watching(gradcheck=True) as run:
        watched = calls_made()
    assert [record.passed for record in run.of(GradientChecked)] == [True]
    assert watched == calls_made() == 1


def test_the_fused_scenario_saves_less_and_trains_alike():
    run = run_script(SCENARIO)
    plain, fused = run.backwards[0::2], run.backwards[1::2]
    assert run.findings == []
    assert {record.saved_bytes for record in plain} == {425_984}
    assert {record.saved_bytes for record in fused} == {296_960}
    assert [r.loss for r in fused] == pytest.approx([r.loss for r in plain], abs=1e-5)
    assert len(fused) == 50 and fused[-1].loss < fused[0].loss - 0.2


def test_the_fused_scenarios_fault_is_a_wrong_backward():
    first = run_script(SCENARIO, "--fault", "derivative").findings[0]
    assert (first.rule, first.severity) == ("wrong-backward", "error")
