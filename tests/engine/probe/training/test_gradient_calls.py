"""Training that takes its gradients from `torch.func` or `autograd.grad`."""

import contextlib
import math

import pytest
import torch
from torch import func, nn

from engine.records.loop import ManualUpdate
from tests.support.watching import watching

pytestmark = pytest.mark.parametrize("lagged", [False, True])

LR, STEPS = 0.05, 8


def by_func(loss_of, weights, x):
    return func.grad(loss_of)(weights, x)


def by_func_with_value(loss_of, weights, x):
    return func.grad_and_value(loss_of)(weights, x)[0]


def by_autograd(loss_of, weights, x):
    leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    return dict(
        zip(leaves, torch.autograd.grad(loss_of(leaves, x), [*leaves.values()]), strict=True)
    )


def by_sample(loss_of, weights, x):
    grads = func.vmap(func.grad(loss_of), in_dims=(None, 0))(weights, x[:, None])
    return {name: grad.mean(0) for name, grad in grads.items()}


def train(differentiate, *, with_optimizer=False, lr=LR, nan_at=None, skips=False):
    """Returns each step's loss and gradient norm."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    weights = {name: p.detach() for name, p in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), lr=lr) if with_optimizer else None

    def loss_of(weights, x):
        return (func.functional_call(model, weights, x) - x[:, :1]).square().mean()

    losses, norms = [], []
    for step in range(STEPS):
        x = torch.randn(16, 4) * (math.nan if step == nan_at else 1)
        grads = differentiate(loss_of, weights, x)
        losses.append(loss_of(weights, x).item())
        norms.append(math.hypot(*(grad.norm() for grad in grads.values())))
        if skips and not math.isfinite(norms[-1]):
            continue
        if optimizer:
            for name, p in model.named_parameters():
                p.grad = grads[name]
            optimizer.step()
        else:
            weights = {name: weight - lr * grads[name] for name, weight in weights.items()}
    return losses, norms


@pytest.mark.parametrize("differentiate", [by_func, by_func_with_value, by_autograd])
def test_updates_by_hand_are_steps(lagged, differentiate):
    with watching(lagged=lagged) as run:
        losses, norms = train(differentiate)
    assert run.findings == [] and (losses, norms) == train(differentiate)
    assert [backward.step for backward in run.backwards] == list(range(STEPS))
    assert [backward.loss for backward in run.backwards] == pytest.approx(losses)
    assert [backward.grad_norm for backward in run.backwards] == pytest.approx(norms)
    deltas = [update.delta_norm for update in run.of(ManualUpdate)]
    assert deltas == pytest.approx([LR * norm for norm in norms[:-1]], rel=1e-4)
    assert sum("torch.func" in text for text in run.unchecked) == 1


def test_under_vmap_there_are_steps_and_no_loss(lagged):
    with watching(lagged=lagged) as run:
        train(by_sample)
    assert [(b.loss, b.grad_norm) for b in run.backwards] == [(None, None)] * STEPS
    assert len(run.of(ManualUpdate)) == STEPS - 1


@pytest.mark.parametrize("differentiate", [by_func, by_autograd])
def test_an_optimizers_steps_get_the_loss(lagged, differentiate):
    with watching(lagged=lagged) as run:
        losses, _ = train(differentiate, with_optimizer=True)
    assert (run.findings, run.backwards) == ([], [])
    assert [step.loss for step in run.steps] == pytest.approx(losses)


@pytest.mark.parametrize("with_optimizer", [False, True])
@pytest.mark.parametrize("differentiate", [by_func, by_autograd, by_sample])
@pytest.mark.parametrize("step", [0, 4])
def test_a_nan_is_found(lagged, differentiate, with_optimizer, step):
    with watching(lagged=lagged) as run:
        train(differentiate, with_optimizer=with_optimizer, nan_at=step)
    assert [(f.rule, f.severity, f.step) for f in run.findings] == [("non-finite", "error", step)]


def test_a_nan_that_is_skipped_is_a_warning(lagged):
    with watching(lagged=lagged) as run:
        train(by_func, nan_at=4, skips=True)
    assert [(f.rule, f.severity, f.step) for f in run.findings] == [("non-finite", "warning", 4)]


def test_max_steps_holds(lagged):
    with watching(lagged=lagged, max_steps=5) as run, contextlib.suppress(SystemExit):
        train(by_func)
    assert len(run.backwards) == 5


def test_gradients_that_move_nothing_are_no_training(lagged):
    model = nn.Linear(4, 1)
    with watching(lagged=lagged) as run:
        train(by_func, lr=0.0)
        for _ in range(STEPS):
            x = (5 + torch.randn(16, 4)).requires_grad_()
            torch.autograd.grad(model(x).sum(), x)
    assert run.backwards == []


def test_an_inner_loop_adds_no_steps(lagged):
    model = nn.Linear(4, 1)
    with watching(lagged=lagged) as run:
        for _ in range(3):
            fast, x = dict(model.named_parameters()), torch.randn(16, 4)
            for _ in range(5):
                loss = func.functional_call(model, fast, x).square().mean()
                grads = torch.autograd.grad(loss, [*fast.values()], create_graph=True)
                fast = {n: w - LR * g for (n, w), g in zip(fast.items(), grads, strict=True)}
            func.functional_call(model, fast, x).square().mean().backward()
    assert [backward.step for backward in run.backwards] == [0, 1, 2]


@pytest.mark.parametrize(
    "loss_of, phase",
    [
        (lambda out, y: nn.functional.mse_loss(out * y.sqrt(), y), "forward"),
        (lambda out, y: (out.exp() * y).log().mean(), "forward"),  # its gradient is finite
        (lambda out, y: (out.exp() * y.relu()).sqrt().mean(), "backward"),
    ],
)
def test_a_nan_that_an_optimizer_gets_is_one_error_in_its_phase(lagged, loss_of, phase):
    with watching(lagged=lagged) as run:
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=LR)
        for step in range(STEPS):
            optimizer.zero_grad()
            for microbatch in range(3):
                y = torch.full((16, 1), -1.0 if (step, microbatch) == (4, 1) else 1.0)
                grads = torch.autograd.grad(
                    loss_of(model(torch.randn(16, 4)), y), [*model.parameters()]
                )
                for param, grad in zip(model.parameters(), grads, strict=True):
                    param.grad = grad if param.grad is None else param.grad + grad
            optimizer.step()
    assert [(f.severity, f.step, f.phase) for f in run.findings] == [("error", 4, phase)]
