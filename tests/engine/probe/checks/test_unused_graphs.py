"""Graphs that pile up with no backward, and the right code that holds as many."""

import functools
import weakref

import pytest
import torch
import torch.nn.functional as F

from engine.probe.checks.graph_leak.check import GraphLeakCheck
from tests.support.evaluations import Training, batches, draw, line_of
from tests.support.watching import watching

watched = functools.partial(watching, checks=[GraphLeakCheck])
MANY = 16


def add_up(model):
    total = 0
    for x, y in batches(MANY):
        total += F.cross_entropy(model(x), y)


@pytest.mark.parametrize("in_train_mode", [False, True])
def test_a_total_is_reported_at_the_call_while_the_run_goes_on(in_train_mode):
    with watched() as run:
        training = Training(data=batches(40))
        training.epochs(1, lambda model: add_up(model.train(in_train_mode)))
        training.epoch()
        (finding,) = run.findings
    assert (finding.rule, finding.step, finding.subjects[0]) == ("graph-leak", 39, "total")
    assert line_of(finding).startswith("total +=")


def test_the_parts_of_a_model_give_one_finding():
    with watched() as run:
        Training().epochs(2, lambda model: add_up(model.eval().forward))
    assert [finding.rule for finding in run.findings] == ["graph-leak"]


@pytest.mark.parametrize("parts", [MANY, 200])
@pytest.mark.parametrize(("passes", "rules"), [(3, []), (MANY, ["graph-leak"])])
def test_a_pass_through_many_parts_is_one_graph(parts, passes, rules):
    with watched() as run:
        Training().epoch()
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(parts))).eval()
        outputs = [model.forward(torch.ones(2)) for _ in range(passes)]
        del outputs
    assert run.rules == rules


@pytest.mark.parametrize("in_train_mode", [False, True])
def test_one_graph_an_epoch(in_train_mode):
    history = []
    with watched() as run:
        training = Training(data=batches(20))
        training.epochs(12, lambda model: history.append(model.train(in_train_mode)(draw()[0])))
    assert [finding.subjects[0] for finding in run.findings] == ["history"]


def drop_at_once(model):
    return [model(x).detach() for x, _ in batches(MANY)]


def leave_in_cycles(model):
    for x, _ in batches(MANY):
        cycle = [model(x)]
        cycle.append(cycle)


def integrate_gradients(model):
    x = draw()[0].requires_grad_()
    torch.autograd.grad(sum(model(x * share).sum() for share in torch.linspace(0, 1, MANY)), x)


def train_on_a_rollout(model):
    torch.stack([model(x) for x, _ in batches(MANY)]).sum().backward()


def train_on_the_hardest(model):
    max((F.cross_entropy(model(x), y) for x, y in batches(MANY)), key=torch.Tensor.item).backward()


@pytest.mark.parametrize(
    "then",
    [drop_at_once, leave_in_cycles, integrate_gradients, train_on_a_rollout, train_on_the_hardest],
)
def test_graphs_that_are_dropped_or_used(then):
    with watched() as run:
        Training().epochs(2, lambda model: then(model.eval()))
    assert run.findings == []


def test_a_line_whose_later_graphs_are_used_is_cleared():
    with watched() as run:
        training = Training()
        for is_warm in (False, True):
            training.epoch()
            assert run.rules == ["graph-leak"] * is_warm
            total = torch.stack([training.model(x) for x, _ in batches(MANY)]).sum()
            if is_warm:
                total.backward()
            del total
    assert run.findings == []


def test_a_rollout_that_is_cut_short():
    with pytest.raises(KeyboardInterrupt), watched() as run:
        training = Training()
        training.epoch()
        rollout = [training.model(x) for x, _ in batches(MANY)]
        raise KeyboardInterrupt(len(rollout))
    assert run.findings == []


def test_a_marked_graph_is_freed_with_its_output():
    with watched():
        model, x = Training().model.eval(), draw()[0]
        output, held = model(x), weakref.ref(x)
        del x
        assert held() is not None
        del output
        assert held() is None
