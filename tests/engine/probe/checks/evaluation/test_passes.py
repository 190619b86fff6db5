"""Which runs of module calls give an `evaluation` record, and what it says."""

import copy
import functools
import statistics

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.probe.checks.evaluation.check import EvaluationCheck
from engine.probe.training.context import Context
from engine.records.evaluations import EvaluationPass
from tests.support.evaluations import (
    CLASSES,
    FEATURES,
    ROWS,
    Training,
    accuracy,
    batches,
    classifier,
    cross_entropy,
    draw,
    loader,
    score,
)
from tests.support.watching import watching

watched = functools.partial(watching, checks=[EvaluationCheck])


def passes(run):
    return [(each.step, each.batches, each.name) for each in run.of(EvaluationPass)]


def losses(run):
    return [each.loss for each in run.of(EvaluationPass)]


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("make", [loader, batches])
def test_each_pass_has_the_mean_of_its_losses(make, mode, lagged):
    means = []

    def validate(model):
        model.eval()
        with mode():
            means.append(statistics.mean(F.cross_entropy(model(x), y).item() for x, y in held_out))

    with watched(lagged=lagged) as run:
        held_out = make(3)
        Training(data=make()).epochs(3, validate)
    assert passes(run) == [(3, 3, ""), (7, 3, ""), (11, 3, "")]
    assert losses(run) == pytest.approx(means)
    assert run.rules == []


@pytest.mark.parametrize(
    ("switches", "mode"), [(False, torch.no_grad), (True, torch.no_grad), (True, torch.enable_grad)]
)
def test_a_pass_wakes_the_check(switches, mode):
    with watched() as run:
        training = Training(data=loader(45))
        training.epoch()
        model = training.model.eval() if switches else training.model
        with mode():
            expected = [cross_entropy(model(x), y).item() for x, y in loader(3)]
    assert passes(run) == [(44, 3, "")]
    assert losses(run) == pytest.approx([statistics.mean(expected)])


def test_the_record_comes_with_the_next_training_call():
    with watched() as run:
        training = Training()
        training.epoch()
        score(training.model.eval(), batches())
        training.model.train()(draw()[0])
        assert passes(run) == [(3, 4, "")]


@pytest.mark.parametrize("make", [loader, batches])
def test_a_pass_with_no_loss_function_has_no_loss(make):
    with watched() as run:
        Training().epochs(2, lambda model: accuracy(model.eval(), make(5)))
    assert (passes(run), losses(run)) == ([(3, 5, ""), (7, 5, "")], [None, None])


WEIGHTS = torch.tensor([0.2, 1.0, 3.0])


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize(
    "loss",
    [
        cross_entropy,
        functools.partial(cross_entropy, ignore_index=1),
        functools.partial(cross_entropy, weight=WEIGHTS, ignore_index=0),
        lambda scores, y, **how: F.cross_entropy(scores, F.one_hot(y, CLASSES).float(), **how),
        lambda scores, y, **how: F.mse_loss(scores, F.one_hot(y, CLASSES).float(), **how),
    ],
)
def test_a_summed_loss_becomes_the_mean_of_the_whole_set(loss, reduction):
    x, y = draw(40)
    with watched(lagged=True) as run:
        training = Training(loss=loss)
        training.epoch()
        parts = zip(x.split(ROWS), y.split(ROWS), strict=True)
        score(training.model.eval(), parts, lambda *pair: loss(*pair, reduction=reduction).sum())
    assert losses(run) == pytest.approx([loss(training.model(x), y).item()], rel=1e-5)


@pytest.mark.parametrize("divisor", [1, ROWS, ROWS * CLASSES])
def test_a_sum_is_divided_as_training_divides_it(divisor):
    def summed(scores, y):
        return F.mse_loss(scores, F.one_hot(y, CLASSES).float(), reduction="sum")

    with watched() as run:
        training = Training(loss=lambda *pair: summed(*pair) / divisor)
        training.optimizer.param_groups[0]["lr"] = 1e-3
        training.epoch()
        sums = score(training.model.eval(), batches(), summed)
    assert losses(run) == pytest.approx([statistics.mean(sums) / divisor])


def test_loaders_in_a_row_are_passes_of_their_own():
    with watched() as run:
        training = Training(data=loader())
        training.epoch()
        for data in (training.data, loader(2), loader(3)):
            score(training.model.eval(), data)
    assert passes(run) == [(3, 4, "train"), (3, 2, ""), (3, 3, "2")]


def test_splits_that_one_line_goes_through_get_the_scripts_names():
    @torch.no_grad()
    def estimate_loss(model):
        model.eval()
        for split in ["train", "val"]:
            for x, y in batches(3):
                means[split] = means.get(split, 0) + F.cross_entropy(model(x), y).item() / 3

    means = {}
    with watched() as run:
        Training().epochs(1, estimate_loss)
    assert passes(run) == [(3, 3, "train"), (3, 3, "val")]
    assert losses(run) == pytest.approx(list(means.values()))


def test_a_batch_may_take_several_calls():
    with watched() as run:
        training = Training()
        training.epoch()
        model = training.model.eval()
        score(lambda x: (model(x) + model(x.flip(1))) / 2, loader(3))
        score(lambda x: model[2](model[1](model[0](x))), batches(5))
    assert passes(run) == [(3, 3, ""), (3, 5, "2")]


def test_a_pass_before_training_waits_for_it():
    with watched() as run:
        training = Training()
        score(training.model.eval(), loader(2))
        training.model.train()(draw()[0])
        assert not run.probe.connection.is_connected
        training.epoch()
    assert passes(run) == [(0, 2, "")]


def test_a_process_that_only_evaluates_stays_silent():
    with watched() as run:
        score(classifier().eval(), loader())
    assert not run.probe.connection.is_connected


def test_full_batch_training_may_validate_after_every_step():
    held_out = batches(1)
    with watched() as run:
        training = Training(data=batches(1))
        for _ in range(6):
            score(training.model.eval(), held_out)
            training.epoch()
    assert passes(run) == [(step, 1, "") for step in range(5)]


def teacher(training, other, x, y):
    accuracy(other, [(x, y)])


def scored_teacher(training, other, x, y):
    score(other, [(x, y), (x.flip(0), y.flip(0))])


def own_labels(training, other, x, y):
    accuracy(training.model.eval(), [(x, y)])
    training.model.train()


def priorities(training, other, x, y):
    score(training.model, [(x, y)])


def teacher_with_graph(training, other, x, y):
    F.cross_entropy(other(x), y)


def attack(training, other, x, y):
    x = x.clone().requires_grad_()
    torch.autograd.grad(F.cross_entropy(training.model.eval()(x), y), x)
    training.model.train()


@pytest.mark.parametrize("make", [loader, batches])
@pytest.mark.parametrize(
    "routine", [teacher, scored_teacher, own_labels, priorities, teacher_with_graph, attack]
)
def test_calls_on_every_step_are_no_evaluations_and_hide_none(routine, make):
    with watched() as run:
        training, other, data = Training(classifier(nn.Dropout())), classifier().eval(), make()
        for _ in range(2):
            training.model.train()
            for x, y in data:
                routine(training, other, x, y)
                training.step(x, y)
            score(training.model.eval(), loader(3))
    assert passes(run) == [(3, 3, ""), (7, 3, "")]
    assert run.rules == []


def test_a_teacher_can_be_validated_too():
    with watched() as run:
        training, average, data = Training(), classifier().eval(), loader()
        for _ in range(2):
            for x, y in data:
                teacher(training, average, x, y)
                training.step(x, y)
            expected = statistics.mean(score(average, loader(3)))
    assert passes(run) == [(3, 3, ""), (7, 3, "")]
    assert losses(run)[-1] == pytest.approx(expected)


@torch.no_grad()
def rollout(model):
    return [model(torch.randn(2, FEATURES)).argmax(1) for _ in range(20)]


@torch.no_grad()
def sample(model):
    x = torch.randn(ROWS, FEATURES)
    for _ in range(5):
        x = model(x)


@pytest.mark.parametrize("in_train_mode", [False, True])
@pytest.mark.parametrize(("then", "width"), [(rollout, CLASSES), (sample, FEATURES)])
def test_rollouts_and_samplers_are_no_evaluations(then, width, in_train_mode):
    with watched() as run:
        training = Training(nn.Linear(FEATURES, width))
        training.epochs(3, lambda model: then(model.train(in_train_mode)))
    assert passes(run) == []


def test_training_in_eval_mode_is_no_evaluation():
    with watched() as run:
        training = Training(classifier().eval())
        for x, y in loader(6):
            training.step(x, y)
        score(training.model, loader(2))
    assert passes(run) == [(5, 2, "")]


def test_a_teacher_is_seldom_read(monkeypatch):
    reads = []
    for name in ("read_tensors", "read_numbers"):
        monkeypatch.setattr(Context, name, lambda context, *_: reads.append(context.loop.step))
    with watched():
        training, other = Training(), classifier().eval()
        for x, y in batches(100):
            scored_teacher(training, other, x, y)
            training.step(x, y)
    assert 0 < len({step for step in reads if step >= 50}) <= 3


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_looking_inside_keeps_the_transformer_fast_path_and_its_bits(monkeypatch):
    fast_path, calls = torch._transformer_encoder_layer_fwd, []

    def counted(*args):
        calls.append(None)
        return fast_path(*args)

    def evaluate(model):
        with torch.no_grad():
            return model.eval()(x, src_key_padding_mask=padding)

    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", counted)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    x, padding = torch.randn(4, 6, 8), torch.arange(6) >= torch.tensor([[6], [5], [4], [3]])
    with watched():
        Training(model, [(x, x)] * 2, F.mse_loss).epoch()
        seen = evaluate(model)
    assert len(calls) == 2
    assert torch.equal(seen, evaluate(copy.deepcopy(model)))
