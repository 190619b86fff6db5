"""Validation in train mode, and the right code that resembles it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import update_bn

from engine.probe.checks.evaluation.check import EvaluationCheck
from tests.support.evaluations import (
    CLASSES,
    FEATURES,
    Training,
    accuracy,
    batches,
    classifier,
    line_of,
    loader,
    score,
)
from tests.support.watching import watching


def run_with(then, model, lagged=False, epochs=3):
    with watching(checks=[EvaluationCheck], lagged=lagged) as run:
        Training(model, loader()).epochs(epochs, then)
    return run


def dropout():
    return classifier(nn.Dropout())


def batch_norm():
    return classifier(nn.BatchNorm1d(8))


@pytest.mark.parametrize(("judge", "make"), [(score, loader), (score, batches), (accuracy, loader)])
@pytest.mark.parametrize(("build", "layer"), [(dropout, "Dropout"), (batch_norm, "BatchNorm1d")])
def test_a_validation_without_eval_is_found_at_its_line(build, layer, judge, make):
    (finding,) = run_with(lambda model: judge(model, make()), build(), lagged=True).findings
    assert (finding.rule, finding.step) == ("train-mode", 3)
    assert f"1 ({layer})" in finding.subjects and "model(x)" in line_of(finding)
    assert run_with(lambda model: judge(model.eval(), make()), build()).findings == []


def test_a_last_test_is_judged_at_the_end():
    assert run_with(lambda model: score(model, loader()), dropout(), epochs=1).rules == [
        "train-mode"
    ]


@pytest.mark.parametrize(("rows", "rules"), [(100, ["train-mode"]), (16, [])])
def test_one_batch_counts_only_if_it_is_unlike_trainings(rows, rules):
    assert run_with(lambda model: score(model, batches(1, rows)), dropout()).rules == rules


class BuildsItsDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(FEATURES, CLASSES)

    def forward(self, x):
        return self.head(nn.Dropout()(x))


def test_a_layer_that_eval_cannot_reach_is_found_where_it_is_called():
    (finding,) = run_with(lambda model: score(model.eval(), loader()), BuildsItsDropout()).findings
    assert "does not reach" in finding.message and "nn.Dropout()(x)" in line_of(finding)


def test_a_model_whose_root_is_never_called():
    run = run_with(lambda model: score(model.forward, loader()), dropout(), epochs=1)
    assert [finding.subjects[1] for finding in run.findings] == ["1 (Dropout)"]


def test_a_test_after_a_validation_that_switches_back():
    def both(model):
        score(model.eval(), loader())
        score(model.train(), loader())

    assert run_with(both, dropout()).rules == ["train-mode"]


def each_batch_again(model):
    score(lambda x: sum(model(x) for _ in range(4)), loader())


def rows_repeated(model):
    score(lambda x: model(x.repeat(4, 1)).view(4, -1, CLASSES).mean(0), loader())


def whole_list_again(model):
    for data in [batches()] * 3:
        score(model, data)


def shuffled_loader_again(model):
    for data in [loader(2, shuffle=True)] * 3:
        score(model, data)


def only_dropout_switched_on(model):
    model.eval()[1].train()
    score(model, loader())
    score(model.forward, loader())


def compared_with_eval_mode(model):
    data = loader()
    score(model.eval(), data)
    score(model.train(), data)


def unscored_samples(model):
    accuracy(model, batches())


@torch.no_grad()
def generated_from_prompts(model):
    for x, _ in loader():
        for _ in range(6):
            x = x + model(x)[:, :1]


def refreshed_and_saved(model):
    update_bn(loader(), model)


def refreshed_and_then_scored(model):
    score(model, loader())
    score(model.eval(), loader())


@pytest.mark.parametrize(
    ("then", "build"),
    [
        (each_batch_again, dropout),
        (rows_repeated, dropout),
        (whole_list_again, dropout),
        (shuffled_loader_again, dropout),
        (only_dropout_switched_on, dropout),
        (compared_with_eval_mode, dropout),
        (unscored_samples, dropout),
        (generated_from_prompts, dropout),
        (refreshed_and_saved, batch_norm),
        (refreshed_and_then_scored, batch_norm),
        (lambda model: score(model, loader()), lambda: classifier(nn.Dropout(0.0))),
    ],
)
def test_train_mode_that_is_meant_or_harmless(then, build):
    assert run_with(then, build(), lagged=True).findings == []


def test_candidates_that_are_scored_after_every_step():
    with watching(checks=[EvaluationCheck]) as run:
        Training(dropout(), batches(1)).epochs(6, lambda model: score(model, batches()))
    assert run.findings == []


def test_images_that_a_generator_makes_from_a_held_out_loader():
    images = torch.randn(24, 2, 4, 4)
    previews = torch.utils.data.DataLoader(images[8:], 4)
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Dropout())
    with watching(checks=[EvaluationCheck]) as run:
        training = Training(model, [(images[:8], -images[:8])] * 4, F.l1_loss)
        training.epochs(2, torch.no_grad()(lambda model: [model(x) for x in previews]))
    assert run.findings == []
