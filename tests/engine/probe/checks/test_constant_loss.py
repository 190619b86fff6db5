"""The loss of the best constant prediction, against one that is found by optimizing."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.probe.checks.constant_loss.check import ConstantLossCheck
from engine.probe.checks.constant_loss.constants import constant_for
from engine.probe.checks.constant_loss.targets import MAX_VALUES, copy_of
from engine.probe.training.events import LossCall
from engine.records.trends import LossSample
from tests.support.watching import watching

ROWS = 200
WEIGHTS = torch.tensor([1.0, 5.0, 0.3])


def labels(*shape):
    return torch.multinomial(torch.tensor([0.7, 0.2, 0.1]), int(np.prod(shape)), True).view(shape)


def padded():
    return labels(ROWS).masked_fill(torch.rand(ROWS) < 0.3, -100)


def soft():
    return (torch.randn(ROWS, 3) + torch.arange(3)).softmax(1)


def bits():
    return (torch.rand(ROWS, 3) < torch.tensor([0.1, 0.5, 0.8])).float()


def skewed():
    return torch.randn(ROWS, 3).exp() * torch.arange(1, 4)


def samples_of(loss_of, steps=1, lagged=False):
    with watching(checks=[ConstantLossCheck], lagged=lagged) as run:
        model = nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of(model(torch.randn(ROWS, 4))).backward()
            optimizer.step()
    return run.of(LossSample)


def best_constant_loss(loss_of):
    constant = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.Rprop([constant], lr=0.1)
    for _ in range(40):
        optimizer.zero_grad()
        (loss := loss_of(constant.expand(ROWS, 3))).backward()
        optimizer.step()
    return loss.item()


@pytest.mark.parametrize(
    ("function", "make", "options"),
    [
        ("cross_entropy", functools.partial(labels, ROWS), {}),
        ("cross_entropy", padded, {"reduction": "sum"}),
        ("cross_entropy", padded, {"weight": WEIGHTS, "label_smoothing": 0.2}),
        ("cross_entropy", soft, {"weight": WEIGHTS, "label_smoothing": 0.1}),
        ("binary_cross_entropy_with_logits", bits, {"pos_weight": WEIGHTS}),
        ("binary_cross_entropy_with_logits", soft, {"reduction": "sum"}),
        ("mse_loss", skewed, {"reduction": "none"}),
        ("l1_loss", skewed, {}),
        ("smooth_l1_loss", skewed, {"beta": 0.5}),
        ("huber_loss", skewed, {"delta": 3.0}),
    ],
)
def test_the_constant_is_the_best_one(function, make, options):
    torch.manual_seed(0)
    target, losses = make(), []

    def loss_of(prediction):
        losses.append(getattr(F, function)(prediction, target, **options).sum())
        return losses[-1]

    (sample,) = samples_of(loss_of)
    (term,) = sample.terms
    assert sample.is_whole and term.function == function
    assert term.loss + term.floor == pytest.approx(losses[0].item())
    assert term.constant + term.floor == pytest.approx(best_constant_loss(loss_of), rel=2e-3)


def test_soft_targets_have_their_entropy_as_a_floor():
    target = soft()
    (sample,) = samples_of(lambda logits: F.cross_entropy(logits, target))
    assert sample.terms[0].floor == pytest.approx(torch.special.entr(target).sum(1).mean().item())


def mean_constant(function, batches):
    """Over the later half of these pairs of a prediction and a target."""
    losses, constant = [], None
    for prediction, target in batches:
        arguments = {"input": prediction.requires_grad_(), "target": target, "reduction": "mean"}
        terms, (_, values) = copy_of(LossCall(function, arguments, torch.ones(()), None))
        assert values.numel() <= 2 * MAX_VALUES
        constant = constant or constant_for(terms)
        losses.append(constant.loss_on(terms, values.double(), None).loss)
    return np.mean(losses[len(losses) // 2 :])


@pytest.mark.parametrize("classes", [10, 1_000, 50_000])
def test_small_batches_of_many_classes_do_not_flatter_it(classes):
    torch.manual_seed(0)
    logits = torch.zeros(1).expand(32, classes)
    batches = ((logits, torch.randint(classes, (32,))) for _ in range(200))
    assert mean_constant("cross_entropy", batches) == pytest.approx(np.log(classes), rel=0.004)


@pytest.mark.parametrize(
    "shape_at",
    [
        lambda n: (1, 500),
        lambda n: (50, 3 + n, 2),
        lambda n: (40, 2_000),
        lambda n: (1, 3, 150, 150),
    ],
    ids=["one row", "lengths vary", "many rows", "a large row"],
)
def test_targets_of_any_shape_give_their_variance(shape_at):
    torch.manual_seed(0)
    batches = ((torch.zeros(shape_at(n)), 3 + 2 * torch.randn(shape_at(n))) for n in range(20))
    assert mean_constant("mse_loss", batches) == pytest.approx(4, rel=0.04)


def entropy(logits, **options):
    return F.cross_entropy(logits, labels(ROWS), **options)


@pytest.mark.parametrize(
    ("loss_of", "terms", "is_whole"),
    [
        pytest.param(lambda y: entropy(y) / 4, 1, True, id="accumulated"),
        pytest.param(lambda y: entropy(y) + 0.1 * F.mse_loss(skewed(), y), 2, True, id="two terms"),
        pytest.param(lambda y: sum(entropy(y) for _ in range(3)), 1, True, id="a loop of calls"),
        pytest.param(lambda y: entropy(y) + y.square().mean(), 1, False, id="with a penalty"),
        pytest.param(lambda y: -entropy(y), 0, False, id="negated"),
        pytest.param(
            lambda y: (entropy(y, reduction="none") * torch.rand(ROWS)).mean(),
            0,
            False,
            id="masked",
        ),
        pytest.param(lambda y: F.mse_loss(y, torch.ones_like(y)), 0, False, id="equal targets"),
        pytest.param(lambda y: F.cross_entropy(y, y.detach() * 0 + 1 / 3), 0, False, id="uniform"),
        pytest.param(lambda y: F.mse_loss(y, y.flip(0)), 0, False, id="targets that learn"),
        pytest.param(lambda y: F.mse_loss(y, skewed() * torch.nan), 0, False, id="NaN"),
        pytest.param(lambda y: F.cross_entropy(y[:0], labels(1)[:0]), 0, False, id="empty"),
        pytest.param(lambda y: F.mse_loss(y[0, 0], torch.rand(())), 0, False, id="one number"),
        pytest.param(lambda y: (y - skewed()).abs().mean(), 0, False, id="by hand"),
    ],
)
def test_which_losses_are_read(loss_of, terms, is_whole):
    (sample,) = samples_of(loss_of)
    assert (len(sample.terms), sample.is_whole) == (terms, is_whole)


def test_few_steps_are_sampled_and_a_lag_changes_nothing():
    def run(lagged):
        torch.manual_seed(0)
        return samples_of(entropy, steps=40, lagged=lagged)

    samples = run(lagged=False)
    assert 5 <= len(samples) <= 12
    assert [s.terms for s in run(lagged=True)] == [s.terms for s in samples]
