import pytest

from engine.probe.checks.no_training import NoTrainingCheck
from engine.records.run import UNWATCHED, Hello, RunEnded, Unchecked
from engine.records.schedules import UnusedOptimizer
from engine.rules.judge import Judge
from tests.support.loops import Script

EVALUATE = "model.eval()\nwith torch.no_grad(): model(batch()[0])\n"
LOAD = "model.load_state_dict(model.state_dict())\n"
LOAD_OPTIMIZER = "optimizer.load_state_dict(optimizer.state_dict())\n"


def run(tmp_path, body):
    return Script(tmp_path, body).run(checks=[NoTrainingCheck])


@pytest.mark.parametrize(
    "body",
    [
        "train(0)",
        EVALUATE,
        LOAD + LOAD_OPTIMIZER,
        LOAD + "for epoch in range(3): model.eval()\n" + EVALUATE,
    ],
    ids=["no call", "random weights", "a resume at the end", "empty epochs"],
)
def test_an_empty_run(tmp_path, body):
    result = run(tmp_path, body)
    (finding,) = result.findings
    source = (tmp_path / "train.py").read_text().splitlines()
    assert finding.rule == "no-training" and "optim.SGD" in source[finding.line - 1]
    assert not result.of(Hello)


@pytest.mark.parametrize(
    "body",
    [
        "model(batch()[0]).sum().backward()",
        "optimizer.step()",
        "torch.func.grad(lambda x: model(x).sum())(batch()[0])",
        LOAD + EVALUATE,
        LOAD + LOAD_OPTIMIZER + EVALUATE,
    ],
    ids=["a backward", "a step", "torch.func", "only an evaluation", "--resume --evaluate"],
)
def test_runs_that_are_not_empty(tmp_path, body):
    result = run(tmp_path, body)
    assert result.error is None and "no-training" not in result.rules


@pytest.mark.parametrize(
    ("status", "others"),
    [("failed", []), ("stopped", []), ("completed", [Unchecked(key=UNWATCHED, text="a child")])],
)
def test_a_run_that_may_not_have_been_empty(status, others):
    judge = Judge()
    for record in [UnusedOptimizer(optimizer="SGD"), *others, RunEnded(status=status, exit_code=0)]:
        judge.feed(record)
    assert judge.findings == []


def test_training_in_a_forked_child_counts(tmp_path, forked):
    body = """
    child = torch.multiprocessing.get_context("fork").Process(target=train, args=(2,))
    child.start()
    child.join()
    """
    result = forked.watched(Script(tmp_path, body).path)
    assert (len(result.of(Hello)), len(result.of(UnusedOptimizer)), result.findings) == (1, 1, [])


def test_through_the_command_it_is_a_warning(work):
    done = work.tui("run", str(Script(work.folder, "").path), "--report", "report.json")
    found = [(finding["rule"], finding["severity"]) for finding in work.report()["findings"]]
    assert (done.returncode, found) == (0, [("no-training", "warning")])
