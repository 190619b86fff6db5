"""What a loss is given where it wants logits or log-probabilities."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical
from torch.utils.checkpoint import checkpoint

from engine.records.losses import LossInput
from tests.support.loss_checks import line_with, train

ROWS, CLASSES = 12, 5
X = torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(0)) * 4
Y = torch.arange(ROWS) % CLASSES
HOT = F.one_hot(Y, CLASSES).float()
PROBABILITIES, SCORES = "gets probabilities", "gets raw scores"


def ctc(given):
    return F.ctc_loss(given[:, None], torch.tensor([[1, 2]]), [ROWS], [2])


def under_autocast(z):
    with torch.autocast("cpu"):
        return F.cross_entropy(z.bfloat16().softmax(1), Y)


FAULTS = {
    "softmax": (lambda z: F.cross_entropy(z.softmax(1), Y), "softmax again"),
    "soft targets": (lambda z: nn.CrossEntropyLoss()(z.softmax(1), HOT), "softmax again"),
    "rows picked": (lambda z: F.cross_entropy(z.softmax(1)[Y > 0], Y[Y > 0]), "softmax again"),
    "autocast": (under_autocast, "softmax again"),
    "by hand": (lambda z: -(HOT * z.softmax(1).log_softmax(1)).sum(), "softmax again"),
    "log of two": (lambda z: -(HOT * z.softmax(1).softmax(1).log()).sum(), "softmax again"),
    "policy": (lambda z: -Categorical(logits=z.softmax(1)).log_prob(Y).sum(), "softmax again"),
    "sigmoid": (lambda z: nn.BCEWithLogitsLoss()(z.sigmoid(), HOT), "sigmoid again"),
    "two sigmoids": (lambda z: nn.BCELoss()(z.sigmoid().sigmoid(), HOT), "sigmoid again"),
    "nll of softmax": (lambda z: F.nll_loss(z.softmax(1), Y), PROBABILITIES),
    "nll of a layer": (lambda z: F.nll_loss(z, Y), SCORES),
    "kl of softmax": (lambda z: F.kl_div(z.softmax(1), HOT, reduction="sum"), PROBABILITIES),
    "kl of a layer": (lambda z: F.kl_div(z / 2, HOT, reduction="sum"), SCORES),
    "ctc of a layer": (ctc, SCORES),
    "over the batch": (lambda z: F.nll_loss(z.log_softmax(0), Y), "over dim 0"),
    "log over the batch": (lambda z: F.nll_loss(z.softmax(0).log()[:7], Y[:7]), "over dim 0"),
    "checkpoint": (
        lambda z: F.cross_entropy(checkpoint(lambda t: t.softmax(1), z, use_reentrant=False), Y),
        "softmax again",
    ),
}
HEALTHY = {
    "smoothing": lambda z: F.cross_entropy(z, Y, label_smoothing=0.1),
    "log_softmax twice": lambda z: F.cross_entropy(z.log_softmax(1), Y),
    "log with eps": lambda z: F.nll_loss((z.softmax(1) + 0.1).log(), Y),
    "minus logsumexp": lambda z: F.nll_loss(z - z.logsumexp(1, keepdim=True), Y),
    "plus logsumexp": lambda z: F.nll_loss(z, Y) + z.logsumexp(1).mean(),
    "gather": lambda z: F.nll_loss(z.softmax(1), Y, reduction="none").square().sum(),
    "advantages": lambda z: F.nll_loss(z.log_softmax(1) * X[:, :1], Y),
    "gate": lambda z: F.cross_entropy(z.softmax(1) * z, Y),
    "target": lambda z: F.cross_entropy(z, (2 * z).softmax(1)),
    "distillation": lambda z: F.kl_div(z.log_softmax(1), (2 * z).softmax(1), reduction="sum"),
    "policy": lambda z: -Categorical(probs=z.softmax(1)).log_prob(Y).sum(),
    "some classes": lambda z: F.nll_loss(z.log_softmax(1)[:, :3], Y % 3),
    "transposed": lambda z: F.nll_loss(z.T.log_softmax(0).T, Y),
    "pairs": lambda z: F.nll_loss((z @ z.T).log_softmax(0), torch.arange(ROWS)),
    "pooling": lambda z: z.softmax(1).logsumexp(0).sum(),
    "ranking": lambda z: F.cross_entropy(z.softmax(1)[:, 1].view(3, 4), Y[:3]),
    "ctc": lambda z: ctc(z.log_softmax(1)),
    "one row": lambda z: F.nll_loss(z[0].log_softmax(0), Y[0]),
    "no rows": lambda z: F.nll_loss(z[:0].log_softmax(1), Y[:0], reduction="sum") + z.sum(),
}


def run_with(loss, steps=3, **options):
    model = nn.Linear(4, CLASSES)
    return train(model, lambda _: loss(model(X)), steps, **options)


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gives_one_finding(name, lagged):
    loss, words = FAULTS[name]
    (finding,) = run_with(loss, lagged=lagged).findings
    assert (finding.rule, finding.step) == ("wrong-loss-input", 0)
    assert words in finding.message


@pytest.mark.parametrize("name", HEALTHY)
def test_what_resembles_a_fault_is_quiet(name):
    run = run_with(HEALTHY[name])
    assert (run.findings, run.unchecked) == ([], [])


def test_the_finding_is_at_the_softmax_and_covers_its_evaluation():
    class Classifier(nn.Linear):
        def forward(self, x):
            return super().forward(x).softmax(1)

    model = Classifier(4, CLASSES)
    run = train(
        model,
        lambda _: F.cross_entropy(model(X), Y),
        3,
        after=lambda _: F.cross_entropy(model(X), Y),
    )
    (finding,) = run.findings
    assert finding.line == line_with("softmax", Classifier.forward)
    assert not any(record.withdrawn for record in run.of(type(finding)))


@pytest.mark.parametrize(
    ("loss", "is_fault"),
    [
        (lambda z: F.nll_loss(z, Y), True),
        (lambda z: F.cross_entropy(z.softmax(1), Y), True),
        (lambda z: F.binary_cross_entropy_with_logits((3 * z).sigmoid(), HOT), True),
        (lambda z: F.nll_loss(z.log_softmax(1), Y), False),
        (lambda z: F.cross_entropy(z, Y), False),
        (lambda z: F.binary_cross_entropy_with_logits(0.3 + z / 100, HOT), False),
    ],
)
def test_a_late_evaluation_is_judged_by_its_values(loss, is_fault):
    model = nn.Linear(4, CLASSES)

    def evaluate(step):
        return step == 40 and loss(model(X))

    run = train(model, lambda _: F.cross_entropy(model(X), Y), 41, after=evaluate, lagged=True)
    assert run.rules == ["wrong-loss-input"] * is_fault


def test_compiled_code_is_judged_by_its_values_and_listed_once():
    model = nn.Sequential(nn.Linear(4, CLASSES), nn.Softmax(1))
    compiled = torch.compile(model, backend="aot_eager")
    run = train(model, lambda _: F.cross_entropy(compiled(X), Y), 2)
    assert (run.rules, len(run.unchecked)) == (["wrong-loss-input"], 1)


def test_the_values_are_those_of_the_input():
    model = nn.Linear(4, CLASSES)
    expected = model(X).detach()
    values = train(model, lambda _: F.nll_loss(model(X), Y), 1).of(LossInput)[0].values
    assert (values.count, values.low, values.high) == (60, expected.min(), expected.max())
    assert values.exp_sums[1] == pytest.approx(expected.exp().sum(1).max().item())


def test_a_loss_that_starts_late_is_found_and_looked_at_rarely():
    model = nn.Linear(4, CLASSES)

    def loss_at(step):
        if step < 50:
            return F.cross_entropy(model(X), Y)
        return F.cross_entropy(model(X).softmax(1), Y)

    run = train(model, loss_at, 200)
    assert run.rules == ["wrong-loss-input"]
    assert len({record.step for record in run.of(LossInput)}) < 12
