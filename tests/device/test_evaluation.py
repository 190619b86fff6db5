"""An evaluation on an accelerator is read late, and never waited for."""

import pytest
import torch
from torch import nn

from engine.probe.checks.evaluation.check import EvaluationCheck
from engine.records.evaluations import EvaluatedNorms, EvaluationPass
from tests.support import simdevice
from tests.support.evaluations import Training, batches, classifier, cross_entropy
from tests.support.watching import watching


@pytest.mark.parametrize(
    ("in_train_mode", "rule"), [(True, "train-mode"), (False, "eval-mismatch")]
)
def test_a_pass_waits_only_for_the_step_before_it(in_train_mode, rule):
    with watching(checks=[EvaluationCheck]) as run:
        training = Training(classifier(nn.BatchNorm1d(8)))
        training.epoch()
        model, data = training.model.train(in_train_mode), batches(6)
        scale = 1 if in_train_mode else 255
        with torch.no_grad(), simdevice.counting() as seen:
            sums = [cross_entropy(model(scale * x), y, reduction="sum") for x, y in data]
        training.epoch()
    assert sum(count for what, count in seen.items() if what.startswith("sync")) <= 1
    (found,) = run.of(EvaluationPass)
    assert found.loss == pytest.approx(sum(sums).item() / sum(len(y) for _, y in data), rel=1e-4)
    assert run.rules == [rule] and bool(run.of(EvaluatedNorms)) != in_train_mode
