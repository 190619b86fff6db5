"""Inputs on another scale, statistics that do not fit, and the right code that resembles them."""

import copy
import functools

import pytest
import torch
from torch import nn

from engine.probe.checks.evaluation.check import EvaluationCheck
from engine.records.evaluations import EvaluatedInputs, EvaluatedNorms
from tests.support.evaluations import (
    CLASSES,
    FEATURES,
    Training,
    accuracy,
    batches,
    classifier,
    draw,
    line_of,
    score,
)
from tests.support.watching import watching

watched = functools.partial(watching, checks=[EvaluationCheck])


def changed(change, count=4):
    return [(change(x), y) for x, y in batches(count)]


def raw(x):
    return 0.22 * x + 0.45


@pytest.mark.parametrize(("judge", "lagged"), [(score, False), (accuracy, True)])
@pytest.mark.parametrize("change", [raw, lambda x: (x - 0.45) / 0.22, lambda x: 255 * x])
def test_inputs_on_another_scale(change, judge, lagged):
    with watched(lagged=lagged) as run:
        Training().epochs(2, lambda model: judge(model.eval(), changed(change)))
    (finding,) = run.findings
    assert (finding.rule, finding.step, finding.subjects[1]) == ("eval-mismatch", 3, "0 (Linear)")
    assert "model(x)" in line_of(finding)


def test_the_scale_is_that_of_the_inputs():
    x, y = draw()
    with watched() as run:
        Training().epochs(1, lambda model: score(model.eval(), [(raw(x), y)]))
    (seen,) = run.of(EvaluatedInputs)[0].passes
    expected = raw(x).std(1, correction=0).quantile(0.5), raw(x).mean(), raw(x).std(correction=0)
    found = seen.pooled.spread, seen.pooled.mean, seen.pooled.deviation
    assert found == pytest.approx([value.item() for value in expected], rel=1e-5)


@pytest.mark.parametrize(
    "change", [torch.clone, lambda x: x / 2 + 0.2, lambda x: x / 4, lambda x: x + 2.5]
)
def test_augmentation_shrunken_latents_and_a_trend_are_fine(change):
    with watched() as run:
        Training().epochs(2, lambda model: score(model.eval(), changed(change)))
    assert run.of(EvaluatedInputs) and run.findings == []


def test_a_pass_that_fits_clears_the_others():
    with watched() as run:
        training = Training()
        training.epochs(2, lambda model: score(model.eval(), changed(raw)))
        assert run.rules == ["eval-mismatch"]
        training.epochs(1, lambda model: score(model.eval(), batches()))
        training.epochs(1, lambda model: score(model.eval(), changed(raw)))
    assert run.findings == []


def test_a_model_that_normalizes_by_itself():
    model = nn.Sequential(nn.LayerNorm(FEATURES, elementwise_affine=False), classifier())
    with watched() as run:
        Training(model).epochs(2, lambda model: score(model.eval(), changed(raw)))
    assert run.of(EvaluatedInputs) and run.findings == []


def test_folds_give_one_finding():
    with watched() as run:
        for _ in range(2):
            Training().epochs(1, lambda model: score(model.eval(), changed(raw)))
    assert [(finding.rule, finding.count) for finding in run.findings] == [("eval-mismatch", 2)]


def test_a_copy_is_judged_by_its_original():
    with watched() as run:
        Training().epochs(1, lambda model: score(copy.deepcopy(model).eval(), changed(raw)))
    assert run.rules == ["eval-mismatch"]


def test_a_frozen_backbone_is_judged_by_what_training_gives_it():
    backbone = nn.Linear(FEATURES, FEATURES).eval()
    with watched() as run:
        training = Training()
        for x, y in batches(8):
            training.step(torch.no_grad()(backbone)(x), y)
        training.model.eval()
        score(lambda x: training.model(backbone(x)), changed(raw))
    assert run.rules == ["eval-mismatch"]


def test_a_model_that_never_leaves_train_mode_and_is_scored_by_hand():
    with watched() as run:
        training = Training()
        training.epochs(2, lambda model: accuracy(model, changed(raw)))
        training.epoch()
    assert run.rules == ["eval-mismatch"]


def test_a_sampler_that_starts_from_wide_noise():
    @torch.no_grad()
    def sample(model):
        return [model(sigma * draw()[0]) for sigma in torch.linspace(200, 30, 40)]

    with watched() as run:
        Training(nn.Linear(FEATURES, FEATURES)).epochs(2, lambda model: sample(model.eval()))
    assert run.of(EvaluatedInputs) and run.findings == []


def test_training_that_goes_on_with_other_data():
    with watched() as run:
        training = Training(data=batches(30) + changed(raw, 12))
        training.epochs(1, lambda model: score(model.eval(), changed(raw)))
    assert run.of(EvaluatedInputs) and run.findings == []


def test_noise_for_an_export_is_no_evaluation():
    with watched() as run:
        Training(data=changed(raw)).epochs(1, lambda model: accuracy(model.eval(), batches(1)))
    assert run.of(EvaluatedInputs) and run.findings == []


def test_images_in_half_precision_and_another_layout():
    model = nn.Sequential(nn.Conv2d(3, 2, 3, 8), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(32, 3))
    images = torch.rand(4, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(CLASSES, (4,))
    with watched() as run, torch.autocast("cpu", cache_enabled=False):
        training = Training(model, [((images - 0.5) / 0.22, labels)] * 4)
        training.epochs(1, lambda model: score(model.eval(), [(images, labels)]))
    assert run.rules == ["eval-mismatch"] and run.of(EvaluatedNorms)


def test_odd_inputs_are_left_alone():
    with watched() as run:
        training = Training(nn.Linear(FEATURES, CLASSES))
        training.epoch()
        x, y = draw()
        for odd in (x.to_sparse(), x * torch.inf, x * 0):
            score(training.model.eval(), [(odd, y)])
        score(training.model, [(x[:0], y[:0]), (x[0], y[0])])
        score(torch.vmap(training.model), [(x, y)])
    assert run.findings == []


def domains(count):
    """Each batch has an offset of its own."""
    return [(x + 4 * torch.randn(FEATURES), y) for x, y in batches(count)]


def normalized(momentum=0.3):
    return nn.Sequential(nn.BatchNorm1d(FEATURES, momentum=momentum), classifier())


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize(
    ("train_on", "momentum", "rules"),
    [(domains, 0.3, ["eval-mismatch"]), (batches, 0.3, []), (domains, 0.01, [])],
)
def test_statistics_that_fit_no_training_batch(train_on, momentum, rules, lagged):
    with watched(lagged=lagged) as run:
        training = Training(normalized(momentum), train_on(30))
        shifted = changed(lambda x: x + torch.tensor([-2.5, 2.5]).repeat(FEATURES // 2))
        training.epochs(1, lambda model: score(model.eval(), shifted))
    assert run.of(EvaluatedNorms) and run.rules == rules


def test_the_fit_is_that_of_the_pooled_batches():
    data = domains(3)
    with watched() as run:
        training = Training(normalized())
        training.epochs(1, lambda model: score(model.eval(), data))
    norm, pooled = training.model[0], torch.cat([x for x, _ in data])
    shifts = (pooled.mean(0) - norm.running_mean).abs() / pooled.std(0, correction=0)
    ratios = pooled.var(0, correction=0) / norm.running_var
    (fit,) = run.of(EvaluatedNorms)[0].norms
    expected = [shifts.quantile(0.5).item(), ratios.quantile(0.5).item()]
    assert [fit.shift, fit.variance_ratio] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("kept", "rules"), [("parameters", ["eval-mismatch"]), ("state", [])])
def test_an_average_without_buffers(kept, rules):
    def validate(model):
        state = dict(model.named_parameters()) if kept == "parameters" else model.state_dict()
        average.load_state_dict(state, strict=False)
        score(average, changed(raw))

    model = normalized()
    average = copy.deepcopy(model).eval()
    with watched() as run:
        Training(model, changed(raw)).epochs(2, validate)
    assert run.rules == rules
    assert all(finding.subjects[0] == "average" for finding in run.findings)


@pytest.mark.parametrize("is_tokens", [False, True])
def test_what_a_compiled_model_hides_is_listed(is_tokens):
    first = nn.Embedding(2, 1) if is_tokens else nn.Identity()
    model = torch.compile(nn.Sequential(first, nn.Flatten(), classifier()), backend="eager")
    data = changed(lambda x: (x > 0).long() if is_tokens else x)
    with watched() as run:
        Training(model, data).epochs(1, lambda model: score(model.eval(), data))
    assert any("eval-mismatch" in text for text in run.unchecked) != is_tokens
