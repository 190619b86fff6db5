import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from engine.probe.checks.layers.check import LayersCheck
from engine.records.trends import Suspicion
from tests.support.watching import watching

STEPS = 60


class Net(nn.Module):
    def __init__(self, forward, bias=None):
        super().__init__()
        self.a, self.b, self.side = nn.Linear(4, 8), nn.Linear(8, 1), nn.Linear(4, 1)
        self.relu, self.body = nn.ReLU(inplace=True), forward
        if bias is not None:
            nn.init.constant_(self.a.bias, bias)

    def forward(self, x):
        return self.body(self, x)


def mse(output, x):
    return F.mse_loss(output, 1 + x[..., :1].abs())


def train(forward, bias=None, loss=mse, during=None, steps=STEPS, lagged=False):
    torch.manual_seed(0)
    model = Net(forward, bias)
    with watching(checks=[LayersCheck], lagged=lagged) as run:
        optimizer = torch.optim.SGD(model.parameters(), 0.01, weight_decay=1e-4)
        for step in range(steps):
            if during:
                during(model, step)
            x = torch.randn(2, 8, 4)
            optimizer.zero_grad()
            loss(model(x), x).backward()
            optimizer.step()
    return run


def plain(m, x):
    return m.b(F.relu(m.a(x)))


def checkpointed(m, x):
    return checkpoint(plain, m, x, use_reentrant=False)


def zero_everything(model, step):
    for parameter in model.parameters() if step == 0 else ():
        nn.init.zeros_(parameter)


FAULTS = {
    "a function": ("a.relu()", "zero", "initialised", plain, -20),
    "in place on a view": ("relu", "zero", "initialised", lambda m, x: m.b(m.relu(m.a(x))), -20),
    "a gelu": ("a.gelu()", "zero", "initialised", lambda m, x: m.b(F.gelu(m.a(x))), -30),
    "a branch": ("a.relu()", "zero", "initialised", lambda m, x: plain(m, x) + m.side(x), -20),
    "in a checkpoint": ("a.relu()", "zero", "initialised", checkpointed, -20),
    "raw inputs": ("a.tanh()", "saturated", "Scale", lambda m, x: m.b(m.a(x + 1e4).tanh()), None),
    "the output": ("side.relu()", "zero", "off the output", lambda m, x: F.relu(m.side(x) - 9), 0),
    "a sigmoid": ("side.sigmoid()", "saturated", "", lambda m, x: (m.side(x) - 40).sigmoid(), 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_dead_layer_is_named_with_its_line_and_likeliest_cause(fault):
    name, state, remedy, forward, bias = FAULTS[fault]
    (finding,) = train(forward, bias).findings
    assert (finding.rule, finding.severity, finding.step) == ("dead-units", "warning", 0)
    assert finding.subjects[0] == name and f"{name} is {state}" in finding.message
    code = (plain if forward is checkpointed or fault == "a branch" else forward).__code__
    assert finding.file == __file__ and finding.line - code.co_firstlineno in (0, 1)
    assert remedy in finding.remedy


def test_weights_that_all_start_at_zero():
    assert train(plain, during=zero_everything).rules == ["dead-units"]


@pytest.mark.parametrize("lagged", [False, True])
def test_a_later_death_has_its_step_and_rate(lagged):
    def kill(model, step):
        if step == 21:
            model.a.bias.data -= 30

    (finding,) = train(plain, during=kill, steps=80, lagged=lagged).findings
    assert finding.step == 21 and "rate was 0.01" in " ".join(finding.evidence)
    assert "Lower the learning rate" in finding.remedy


def test_a_layer_that_revives_was_only_a_suspicion():
    def revive(model, step):
        if step == STEPS - 3:
            model.a.bias.data.zero_()

    run = train(plain, -20, during=revive)
    assert run.findings == []
    assert [record.finding.withdrawn for record in run.of(Suspicion)] == [False, True]


def both(m, x):
    return plain(m, x), m.side(x)


def with_term(term):
    return {"forward": both, "loss": lambda pair, x: mse(pair[0], x) + term(pair[1])}


def confident(score):
    return F.binary_cross_entropy((score - 40).sigmoid(), torch.zeros_like(score))


LOOK_ALIKES = {
    "sparse": {"forward": plain, "bias": -1.3},
    "a factor of zero": {"forward": lambda m, x: m.side(x) + 0 * plain(m, x)},
    "another path": {"forward": lambda m, x: m.b(F.relu(h := m.a(x)) + 0.01 * h), "bias": -20},
    "a missing input": {"forward": lambda m, x: m.side(x) + plain(m, 0 * x), "bias": 0},
    "a hinge that is met": with_term(lambda score: F.relu(score - 50).mean()),
    "a squared hinge": with_term(lambda score: F.relu(score - 50).square().mean()),
    "a head that is sure and right": with_term(confident),
    "a loss of zero": {"forward": plain, "bias": -20, "loss": lambda out, x: 0 * out.sum()},
}


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_look_alikes_are_not_even_suspected(case):
    run = train(**LOOK_ALIKES[case])
    assert (run.findings, run.of(Suspicion), run.unchecked) == ([], [], [])
