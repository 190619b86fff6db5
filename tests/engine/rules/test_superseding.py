"""A cause hides only the findings that it explains, and says what it hides."""

import pytest
import torch

from engine.records.autograd import NonFinite
from engine.records.evidence import ReusedGradient
from engine.records.loop import Step
from engine.records.loop import TestStarted as NewTest
from engine.records.run import RunEnded, Unchecked
from engine.rules.judge import Judge
from engine.rules.ledger import Ignore
from tests.support.models import loss_of, mlp, sgd, train_step
from tests.support.watching import watching

TWO_TESTS = """\
import torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def test_nan():
    model(torch.full((2,), torch.nan)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_stale():
    model.reset_parameters()
    for _ in range(4):
        model(torch.randn(2)).sum().backward()
        optimizer.step()
"""


def spoil(model, optimizer):
    (loss_of(model) * torch.nan).backward()
    optimizer.step()


def never_clear(model, optimizer):
    for _ in range(4):
        loss_of(model).backward()
        optimizer.step()


def nan(step, params=(0,), **fields):
    fault = {"phase": "forward", "certainty": "unknown", "reached": "weights", **fields}
    return NonFinite(step=step, params=list(params), **fault)


def reuse(step, params=(0,)):
    return ReusedGradient(step=step, track=0, params=list(params), cause="not cleared")


def reach(step):
    totals = {"loss": 1.0, "grad_norm": 1.0, "delta_norm": 0.1, "lrs": [0.1]}
    return Step(step=step, track=0, track_step=step, **totals)


def judged(records, ignores=()):
    """The rules that have findings, and what is listed as hidden."""
    judge, end = Judge(ignores), RunEnded(status="completed", exit_code=0)
    news = [new for record in [*records, end] for new in judge.feed(record)]
    hidden = [new.text for new in news if isinstance(new, Unchecked)]
    return sorted(finding.rule for finding in judge.findings), hidden


BOTH = (["non-finite", "stale-gradient"], [])


@pytest.mark.parametrize("order", [1, -1], ids=["cause first", "symptom first"])
def test_what_a_nan_explains_is_hidden_and_listed_as_unchecked(order):
    rules, (text,) = judged([reach(3), *[nan(3), reuse(3)][::order]])
    assert rules == ["non-finite"]
    assert text.startswith("stale-gradient from step 3: non-finite at step 3")


@pytest.mark.parametrize(
    "records",
    [
        pytest.param([reach(3), nan(3), reuse(3, params=[1])], id="other parameters"),
        pytest.param([reach(3), nan(3), reach(9), reuse(9)], id="after it is over"),
        pytest.param([reach(2), reuse(2), reach(3), nan(3)], id="before it began"),
        pytest.param([NewTest(name="a"), nan(0), NewTest(name="b"), reuse(0)], id="another test"),
    ],
)
def test_what_it_does_not_explain_is_shown(records):
    assert judged(records) == BOTH


def test_it_hides_for_as_long_as_it_lasts():
    lasting = [record for n in range(4, 10) for record in (reach(n), nan(n, repeat=True))]
    assert judged([reach(3), nan(3), *lasting, reuse(9)])[0] == ["non-finite"]


def test_an_ignored_finding_hides_nothing():
    assert judged([reach(3), nan(3), reuse(3)], [Ignore("non-finite")]) == (["stale-gradient"], [])


def test_a_nan_in_one_model_leaves_the_fault_of_the_next_to_be_found():
    with watching() as run:
        first, second = mlp(), mlp()
        spoil(first, sgd(first))
        never_clear(second, sgd(second))
    assert run.rules == BOTH[0]


def test_a_nan_that_the_script_recovers_from_leaves_a_later_fault_to_be_found():
    with watching() as run:
        model = mlp()
        optimizer = sgd(model)
        spoil(model, optimizer)
        model.load_state_dict(mlp().state_dict())
        for _ in range(3):
            train_step(model, optimizer)
        never_clear(model, optimizer)
    assert run.rules == BOTH[0]


def test_a_loop_on_spoilt_weights_gives_only_the_nan():
    with watching() as run:
        model = mlp()
        optimizer = sgd(model)
        spoil(model, optimizer)
        never_clear(model, optimizer)
    assert run.rules == ["non-finite"]


def test_a_nan_in_one_pytest_test_leaves_the_fault_of_the_next_to_be_found(forked, tmp_path):
    tests, main = tmp_path / "test_two.py", tmp_path / "main.py"
    tests.write_text(TWO_TESTS)
    main.write_text(f"import pytest\nraise SystemExit(pytest.main([{str(tests)!r}]))")
    run = forked.watched(main)
    assert (run.returncode, run.failures) == (0, []), run.stdout
    found = [(finding.rule, finding.test.rpartition("::")[2]) for finding in run.findings]
    assert found == [("non-finite", "test_nan"), ("stale-gradient", "test_stale")]
