"""What a finding holds, when there is none, and what the search leaves untouched."""

import math
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from engine.probe.checks.non_finite import search
from engine.probe.checks.non_finite.reporter import MAX_SEARCHES
from engine.records.autograd import NonFinite
from engine.records.commands import Go
from engine.records.run import Paused
from tests.support.memory import collector_off
from tests.support.origins import non_finite
from tests.support.roots import ROOT_LINE, Root, batches, positive_model, train
from tests.support.watching import watching

NAN, INF = math.nan, math.inf


def test_a_finding_holds_the_evidence():
    with watching() as run:
        train(positive_model(), batches(12, 7, -4.0), accumulate=3)
    (finding,) = run.findings
    assert (finding.step, finding.count, finding.line) == (2, 2, ROOT_LINE)
    assert (finding.phase, finding.op, finding.certainty) == ("forward", "sqrt", "exact")
    assert finding.subjects == ["1.0", "0.weight"]
    assert [run.names.param(param) for param in finding.params] == ["0.weight"]
    assert finding.evidence[:3] == [
        "step 2, microbatch 2, phase forward; the origin is exact",
        "output, float32 [3, 2]: 1 NaN, 0 +Inf and 0 -Inf of 6 in row 1",
        "first bad values: nan at [1, 0]",
    ]
    assert "from -4 to 1; 1 of 6 inputs is negative" in finding.evidence[3].replace("0.9999", "1")
    assert "clamp_min" in finding.remedy


def test_bad_data_is_named_with_its_row():
    with watching() as run:
        train(positive_model(), batches(4, 2, NAN))
    (finding,) = run.findings
    assert (finding.phase, finding.step) == ("input", 2)
    assert "in row 1" in finding.message


def test_a_second_cause_after_recovery_is_a_second_finding():
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=0.0001)
    with watching() as run:
        for step in range(9):
            first = (weight * (-1 if step == 2 else 1)).sqrt().sum()
            second = (weight * (-1 if step == 6 else 1)).log().sum()
            (first + second).backward()
            if (first + second).isnan():
                weight.grad.zero_()
            optimizer.step()
            optimizer.zero_grad()
    assert [(f.step, f.op, f.count) for f in non_finite(run)] == [(2, "sqrt", 1), (6, "log", 1)]


def test_a_poisoned_run_is_looked_into_once():
    with watching() as run:
        train(positive_model(), batches(40, 1, -1.0))
    assert sum(not record.repeat for record in run.of(NonFinite)) == 1
    assert [finding.count for finding in run.findings] == [39]


def test_searches_are_capped():
    weight, faults = nn.Parameter(torch.ones(1)), MAX_SEARCHES + 5
    with watching() as run:
        for step in range(2 * faults):
            (weight.sum() + (NAN if step % 2 else 0.0)).backward()
    assert sum(not record.repeat for record in run.of(NonFinite)) == MAX_SEARCHES
    assert [finding.count for finding in non_finite(run)] == [faults]


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize("value", [-1.0, 0.0])
def test_the_run_pauses_before_the_optimizer_writes(value, lagged):
    model, finite = positive_model(), []

    def on_pause(_):
        finite.append(bool(model[0].weight.isfinite().all()))
        return [Go()]

    with watching(await_verdicts=True, on_pause=on_pause, lagged=lagged) as run:
        train(model, batches(3, 0, value))
    assert [(pause.step, pause.reason) for pause in run.of(Paused)] == [(0, "finding")]
    assert finite == [True]


def test_it_pauses_for_a_gradient_spoiled_after_backward():
    weight, seen = nn.Parameter(torch.ones(2)), []
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with watching(await_verdicts=True, on_pause=lambda _: seen.append(weight.tolist()) or [Go()]):
        weight.sum().backward()
        weight.grad[0] = NAN
        optimizer.step()
    assert seen == [[1.0, 1.0]]


def test_a_bad_gradient_that_is_dropped_is_neither_a_finding_nor_blamed_later():
    def loss_of(h):
        harmless = (h - 5).relu().sqrt()
        return harmless.sum() + torch.acos(h * scale.pop(0)).sum()

    model, scale = nn.Linear(2, 2), [0.5] * 8 + [1.0]
    nn.init.zeros_(model.weight), nn.init.ones_(model.bias)
    with watching() as run:
        train(model, torch.ones(9, 3, 2), loss_of, torch.optim.SGD(model.parameters(), lr=1e-12))
    assert [(f.step, f.op) for f in non_finite(run)] == [(8, "AcosBackward0")]


def test_minus_infinity_in_a_parameter_is_a_mask():
    transitions = nn.Parameter(torch.tensor([0.0, 1.0, -INF]))
    optimizer = torch.optim.Adam([transitions])
    with watching() as run:
        for _ in range(4):
            optimizer.zero_grad()
            transitions.logsumexp(0).backward()
            optimizer.step()
    assert non_finite(run) == []


def test_bad_state_from_a_checkpoint_is_an_input():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, torch.ones(1, 3, 2), optimizer=optimizer)
    optimizer.state[model.bias]["exp_avg"][0] = NAN
    with watching() as run:
        train(model, torch.ones(3, 3, 2), optimizer=optimizer)
    (finding,) = run.findings
    assert (finding.phase, finding.subjects) == ("input", ["bias"])
    assert finding.evidence[1].startswith("exp_avg,")


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize("bad, phase, op", [(NAN, "input", None), (0, "backward", "SqrtBackward0")])
def test_optimizers_inside_the_pass_are_not_blamed_for_what_it_gives_them(bad, phase, op, lagged):
    with watching(lagged=lagged) as run:
        model = positive_model()
        for weight in model.parameters():
            optimizer = torch.optim.SGD([weight], lr=1e-9)
            weight.register_post_accumulate_grad_hook(
                lambda _, o=optimizer: o.step() or o.zero_grad()
            )
        for value in (1, 1, 1, 1, bad, 1):
            model(torch.full((3, 2), float(value))).mean().backward()
    (finding,) = run.findings
    assert (finding.step, finding.severity, finding.count) == (4, "error", 2)
    assert finding.phase == phase and op in (None, finding.op)


def scaled_training(data, step_with_scaler=True):
    model, scaler = positive_model(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    for x in data:
        optimizer.zero_grad()
        scaler.scale(model(x).mean()).backward()
        if step_with_scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()


def test_a_scaler_that_skips_a_few_steps_is_healthy():
    with watching() as run:
        scaled_training(torch.cat([torch.zeros(5, 3, 2), torch.ones(3, 3, 2)]))
    assert run.findings == []


def test_a_scaler_that_collapses_is_a_finding_with_its_origin():
    with watching() as run:
        scaled_training(torch.cat([torch.ones(3, 3, 2), torch.zeros(40, 3, 2)]))
    (finding,) = run.findings
    assert (finding.step, finding.op, finding.line) == (3, "SqrtBackward0", ROOT_LINE)
    assert "collapsed from 65536" in finding.message
    assert finding.count == 40


def test_an_overflow_that_bypasses_the_scaler_is_a_finding():
    with watching() as run:
        scaled_training(torch.zeros(2, 3, 2), step_with_scaler=False)
    (finding,) = non_finite(run)
    assert "scaler.step" in finding.remedy


def test_an_unrelated_error_beside_masks_and_missing_labels_is_no_finding():
    def script():
        scores = nn.Linear(2, 2)(torch.ones(3, 2)).masked_fill(torch.tensor([True, False]), -INF)
        errors, lowest = scores - torch.full((3, 2), NAN), scores.min()
        return errors @ torch.ones(5) + lowest

    with pytest.raises(RuntimeError), watching() as run:
        script()
    assert run.findings == []


def exits_after_a_report(labels, _):
    print(labels.nanmean(), labels.isnan().sum())
    sys.exit(0)


def indexes_wrongly(labels, hidden):
    return hidden[0][~labels.isnan()]


def check_finite(_, hidden):
    tensor = hidden.log()
    if tensor.isfinite().all():
        return
    raise SystemExit(1)


def refuses_data(labels, _):
    if labels.isnan().any():
        raise ValueError("missing labels")


@pytest.mark.parametrize(
    ("ending", "ops"),
    [
        (exits_after_a_report, []),
        (indexes_wrongly, []),
        (check_finite, ["log"]),
        (refuses_data, [None]),
    ],
)
def test_only_a_failed_test_for_nan_makes_an_ending_a_finding(ending, ops):
    with pytest.raises((Exception, SystemExit)), watching() as run:
        ending(torch.full((3, 2), NAN), -torch.ones(3, 2, requires_grad=True))
    assert [finding.op for finding in run.findings] == ops


def outcome():
    """Of a run whose loss goes bad in a checkpointed block, behind dropout and batch norm."""
    torch.manual_seed(0)
    block = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.1), nn.Linear(2, 2), Root())
    stem, calls = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), []
    block.register_forward_pre_hook(lambda *_: calls.append(1))
    checkpoint(block, stem(torch.randn(8, 2)), use_reentrant=False).mean().backward()
    tensors = [*stem.buffers(), *block.buffers(), torch.get_rng_state()]
    return len(calls), [tensor.tolist() for tensor in tensors]


def test_the_search_runs_no_user_code_and_changes_no_state():
    with watching() as run:
        watched = outcome()
    assert non_finite(run) and watched == outcome()


def test_no_tensor_outlives_its_step():
    with collector_off(), watching():
        model, alive = positive_model(), []
        for value in (1.0, 0.0, 1.0, -1.0):
            x = torch.full((3, 2), value)
            alive.append(weakref.ref(x))
            model.zero_grad()
            model(x).mean().backward()
            del x
            assert not any(held() is not None for held in alive)


def test_a_failed_search_still_gives_the_finding(monkeypatch):
    monkeypatch.setattr(search, "blame", lambda *_: 1 / 0)
    with watching(strict=False) as run:
        train(positive_model(), batches(3, 1, -1.0))
    assert [(f.step, f.certainty) for f in run.findings] == [(1, "unknown")]
    assert any("ZeroDivisionError" in text for text in run.unchecked)
