"""The checks need only torch, and their arithmetic does not depend on the script's settings."""

import contextlib
import json
import subprocess
import sys

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import engine
from engine.probe.control.inspection import view_tensor
from engine.probe.training.context import Context
from tests.support.evaluations import Training, batches, classifier, draw, score
from tests.support.optimizers import own_adamw
from tests.support.processes import ROOT
from tests.support.watching import watching

CHILD = f"""
import runpy, sys
sys.modules["numpy"] = None  # importing it raises
runpy.run_path({__file__!r})["report_with_odd_settings"]()
"""


def fit(optimizer, loss_at, steps):
    for step in range(steps):
        optimizer.zero_grad()
        loss_at(step).backward()
        optimizer.step()


def deep(build, dtype=torch.float32):
    """Its tensors are small, but their samples together are not."""
    model = nn.Sequential(*(nn.Linear(12, 12) for _ in range(30))).to(dtype)
    fit(build(model.parameters()), lambda _: model(draw()[0].to(dtype)).sum(), 4)


def healthy():
    training = Training(classifier(nn.BatchNorm1d(8)))
    training.epochs(3, lambda model: score(model.eval(), batches()))
    engine.compare("numbers", [1, 0.1, 2j], [1, 0.1, 2j])
    deep(torch.optim.Rprop, torch.bfloat16)


def wrong_update():
    deep(own_adamw("no decay"))


def lost_updates():
    gain = torch.full((100,), 1.5, dtype=torch.bfloat16, requires_grad=True)
    fit(torch.optim.SGD([gain], lr=1e-3), lambda _: gain.sum(), 12)


def softmax_twice():
    Training(nn.Sequential(classifier(), nn.Softmax(1))).epoch()


def raw_evaluation():
    Training().epochs(2, lambda model: score(model.eval(), [(255 * x, y) for x, y in batches()]))


def unshifted_labels():
    words, recurrent, head = nn.Embedding(11, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 11)
    model = nn.ModuleList([words, recurrent, head])

    def loss_at(_):
        ids = torch.randint(11, (64, 64))
        return F.cross_entropy(head(recurrent(words(ids))[0]).flatten(0, 1), ids.flatten())

    fit(torch.optim.SGD(model.parameters()), loss_at, 12)


def nan_input():
    x, y = draw()
    Training().step(x.log(), y)


def unknown_optimizer():
    deep(own_adamw(name="Novel"))


LOOPS = {
    healthy: [],
    wrong_update: ["update-mismatch"],
    lost_updates: ["update-lost"],
    softmax_twice: ["wrong-loss-input"],
    raw_evaluation: ["eval-mismatch"],
    unshifted_labels: ["wrong-labels"],
    nan_input: ["non-finite"],
    unknown_optimizer: [],
}


def outcome(loop):
    torch.manual_seed(0)
    with watching() as run:
        loop()
    findings = [[each.rule, each.step, each.message] for each in run.findings]
    return {"findings": findings, "unchecked": run.unchecked}


def report_with_odd_settings():
    read_tensors, started = Context.read_tensors, []

    @contextlib.contextmanager
    def odd_settings(doing):
        """They hold only for our own arithmetic, so that the loops' results stay the same."""
        torch.set_num_threads(2)
        torch.set_default_dtype(torch.float16)
        threads = psutil.Process().num_threads()
        with torch.device("meta"):
            yield
        if psutil.Process().num_threads() > threads:
            started.append(repr(doing))
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(1)

    Context.read_tensors = lambda context, tensors, then: read_tensors(
        context, tensors, odd_settings(then)(then)
    )
    report = {loop.__name__: outcome(loop) for loop in LOOPS}
    histogram = view_tensor("weight", torch.arange(96.0)).histogram
    print(json.dumps({**report, "started_threads": started, "histogram": histogram}))


@pytest.fixture(scope="module")
def report():
    child = subprocess.run([sys.executable, "-c", CHILD], cwd=ROOT, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert "engine" not in child.stderr.replace(__file__, "")  # no warning comes from our code
    return json.loads(child.stdout)


def test_findings_and_unchecked_lines_are_the_same(report):
    for loop, rules in LOOPS.items():
        expected = outcome(loop)
        assert [rule for rule, _, _ in expected["findings"]] == rules
        assert report[loop.__name__] == expected
    assert report["unknown_optimizer"]["unchecked"]
    assert report["histogram"] == [2] * 48
    assert report["started_threads"] == []  # after that, a forked process would hang
