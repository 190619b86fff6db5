"""Labels of one class, for a whole run or for one stretch after another."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.records.losses import ClassRun
from engine.records.run import Hello, RunEnded
from engine.rules.judge import Judge
from tests.support.loss_checks import train

X = torch.linspace(-1, 1, 32).view(8, 4)


def classify(labels_at, steps, **options):
    model = nn.Sequential(nn.Linear(4, 3), nn.LogSoftmax(1))
    return train(model, lambda at: F.nll_loss(model(X), labels_at(at)), steps, **options)


def all_of(label):
    return torch.full((8,), label)


@pytest.mark.parametrize("lagged", [False, True])
def test_sorted_classes_are_found_when_the_first_comes_back(lagged):
    def labels_at(step):
        return torch.arange(8) % 2 if step % 14 > 10 else all_of(step // 14 % 2)

    run = classify(labels_at, 42, lagged=lagged)
    (finding,) = run.findings
    assert (finding.rule, finding.step, finding.subjects) == ("wrong-labels", 0, ["0.weight"])
    runs = {(r.label, r.step, r.steps, r.labels) for r in run.of(ClassRun) if r.steps > 8}
    assert runs == {(0, 0, 11, 88), (1, 14, 11, 88), (0, 28, 11, 88)}


def test_one_pass_and_rare_events_are_quiet():
    assert classify(lambda step: all_of(step // 12), 36).findings == []
    assert classify(lambda step: (torch.arange(8) < (step == 33)).long(), 70).findings == []


@pytest.mark.parametrize("others", [[], [0, 1]], ids=["all ignored", "two classes"])
def test_ignored_labels_are_no_class_among_very_many(others):
    model, inputs = nn.Linear(4, 3), X.repeat(600, 1)
    labels = torch.tensor(others + [-100] * (len(inputs) - len(others)))
    run = train(model, lambda _: F.cross_entropy(model(inputs), labels, reduction="sum"), 12)
    assert run.of(ClassRun) == []


def test_a_load_starts_the_classes_anew():
    model = nn.Linear(4, 2)

    def reload(step):
        return step == 23 and model.load_state_dict(model.state_dict())

    def loss_at(step):
        return F.cross_entropy(model(X), all_of(step // 12 % 2))

    assert train(model, loss_at, 36, after=reload).findings == []


def test_a_whole_run_of_one_class_is_found_beside_ignored_labels():
    (finding,) = classify(lambda _: torch.tensor([2] * 7 + [-100]), 30).findings
    assert finding.evidence == ["210 labels in 30 steps, all one class"]
    assert classify(lambda _: all_of(2), 29).findings == []


def test_empty_masks_are_found():
    model, images = nn.Conv2d(1, 1, 1), torch.ones(2, 1, 50, 50)
    run = train(model, lambda _: F.binary_cross_entropy_with_logits(model(images), 0 * images), 30)
    assert run.rules == ["wrong-labels"]


def real(critic):
    return F.binary_cross_entropy_with_logits(critic(X), torch.ones(8, 1))


@pytest.mark.parametrize(
    ("loss", "microbatches"),
    [
        (lambda m, _: real(m) + F.binary_cross_entropy_with_logits(m(-X), torch.zeros(8, 1)), 1),
        (lambda m, _: real(m) + F.softplus(m(-X)).mean(), 1),
        (lambda m, at: F.softplus(m(-X)).mean() if at % 2 else real(m), 2),
        (lambda m, _: F.cross_entropy(m(X).view(4, 2), torch.zeros(4).long()), 1),
    ],
    ids=["two terms", "fakes by hand", "fakes in a backward of their own", "ranking"],
)
def test_targets_that_are_constant_by_design_are_quiet(loss, microbatches):
    critic = nn.Linear(4, 1)
    assert train(critic, lambda at: loss(critic, at), 31, microbatches).findings == []


@pytest.mark.parametrize(("labels", "expected"), [((0, 0), [[0, 1]]), ((0, 1), [])])
def test_one_class_must_be_that_of_every_rank(labels, expected):
    judge = Judge()
    judge.feed(Hello(rank=0, pid=1, world_size=2, distributed=True, torch_version=""))
    run = ClassRun(step=0, steps=40, labels=400, label=0, head="w", head_id=0, world_size=2)
    for rank, label in enumerate(labels):
        judge.feed(replace(run, rank=rank, label=label, is_whole_run=True))
    judge.feed(RunEnded(status="completed", exit_code=0))
    assert [finding.ranks for finding in judge.findings] == expected
