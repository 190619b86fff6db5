"""`not-learning`, `loss-divergence` and `vanishing-gradient`: on made-up records for the shapes of
long runs, and on a few real loops."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.probe.checks.constant_loss.check import ConstantLossCheck
from engine.records.base import Place
from engine.records.loop import Backward, GroupInfo, ParamInfo, Params, Step, Track
from engine.records.run import RunEnded, Unchecked
from engine.records.setup import BatchTensor, Setup
from engine.records.trends import LossSample, LossTerm, Suspicion
from engine.rules import not_learning
from engine.rules.judge import Judge
from engine.rules.loss_divergence import LossDivergence
from engine.rules.not_learning import NotLearning
from engine.rules.vanishing_gradient import VanishingGradient
from engine.rules.zero_lr import ZeroLr
from tests.support.watching import watching

LAYERS = 10
LINE = Place(file="/train.py", line=7)


def course(loss, steps=900, start=0, track=0, model=None, noise=0.02, **given):
    """The records of a model whose best constant gets a loss of 1. Each of `given` is a value, or
    a function of the track's step. `gradients` has one size a layer, from the first to the last."""
    model = track if model is None else model
    ids = list(range(100 * model, 100 * model + LAYERS))
    info = {"model": f"net{model}", "shape": [4, 4], "dtype": "float32", "device": "cpu"}
    yield Params(params=[ParamInfo(id=n, name=f"{n}.weight", **info) for n in ids])
    yield Track(track=track, name="o", optimizer="SGD", groups=[GroupInfo(name="0", params=ids)])
    usual = {"lr": 0.1, "norm": 2.0, "delta": 1e-3, "gradients": [1.0] * LAYERS, "readable": True}
    usual |= {"loss": loss, "whole": True, "maximizes": False, "function": "mse_loss"}
    chance = random.Random(0)
    for n in range(0, steps, 5):
        now = {
            key: value(n) if callable(value) else value for key, value in (usual | given).items()
        }
        step, value = start + n, now["loss"] * chance.gauss(1, noise)
        term = LossTerm(function=now["function"], place=LINE, loss=value, constant=1.0)
        if n % now.get("gap", 5) == 0:
            yield LossSample(
                step=step,
                tracks=[track],
                terms=[term] * now["readable"],
                is_whole=now["readable"] and now["whole"],
                maximizes=now["maximizes"],
            )
        both = {"step": step, "loss": now.get("total", value), "grad_norm": 1.0}
        yield Backward(microbatch=0, saved_bytes=0, tracks=[track], params=ids[::-1], **both)
        yield Step(
            track=track,
            track_step=n,
            delta_norm=now["delta"],
            lrs=[now["lr"]],
            params=ids,
            grad_norms=now["gradients"],
            delta_norms=[now["delta"]] * LAYERS,
            weight_norms=[now["norm"]] * LAYERS,
            **both,
        )


def judged(*courses):
    """The findings, and what is listed as unchecked."""
    judge = Judge(rules=[NotLearning, LossDivergence, VanishingGradient, ZeroLr])
    records = [*(r for each in courses for r in each), RunEnded(status="completed", exit_code=0)]
    texts = [new.text for r in records for new in judge.feed(r) if isinstance(new, Unchecked)]
    assert not any("internal error" in text for text in texts)
    return judge.findings, texts


def rules_of(*courses):
    return [finding.rule for finding in judged(*courses)[0]]


def switch(at, before, after):
    return lambda n: before if n < at else after


def fading(factor):
    return [factor ** (layer + 1 - LAYERS) for layer in range(LAYERS)]


BLOWN = {"loss": switch(400, 0.3, 5.0), "norm": switch(400, 2.0, 9.0)}
WILD = {"loss": switch(400, 1.0, 500.0), "norm": switch(400, 2.0, 90.0)}
FADED = {"loss": 1.0, "steps": 200, "gradients": fading(10), "delta": 1e-9}
FAULTS = {
    "not-learning": {
        "flat": {"loss": 1.004},
        "fell to the constant": {"loss": lambda n: 1.01 + 400 * 0.95**n},
        "after a warm-up": {"loss": 1.02, "lr": lambda n: min(n, 200) / 1e3},
        "far above, and noisy": {"loss": 3.0, "noise": 0.3},
        "classes, far above and still": {"loss": 2.0, "function": "nll_loss", "delta": 1e-7},
    },
    "loss-divergence": {
        "mild": BLOWN,
        "with a penalty": {**BLOWN, "whole": False},
        "never fell": {**WILD, "steps": 1_500},
        "no targets": {**WILD, "readable": False},
        "it swings": {**WILD, "loss": lambda n: 1 if n < 400 else 500 if n < 850 else 40},
    },
    "vanishing-gradient": {
        "still": FADED,
        "long": {**FADED, "steps": 900},
        "decaying": {**FADED, "delta": 2e-4, "norm": lambda n: 2 * (1 - 1e-4) ** n},
        "no targets": {**FADED, "readable": False},
    },
}
HEALTHY = {
    "too short to tell": {"loss": 1.0, "steps": 450},
    "a weak signal": {"loss": 0.985, "noise": 0.04},
    "resumed": {"loss": 0.7},
    "a breakthrough at the very end": {"loss": switch(820, 1.0, 0.5)},
    "still falling": {"loss": lambda n: 50 * 0.998**n},
    "in its warm-up": {"loss": 1.1, "lr": lambda n: (n + 1) * 1e-8},
    "once learned": {"loss": switch(150, 0.5, 1.0)},
    "one term of several": {"loss": 1.0, "whole": False},
    "a margin": {"loss": lambda n: 4 - n / 5_000, "function": "cross_entropy"},
    "a policy's loss": {"loss": 1.0, "total": math.sin, "readable": False},
    "by hand, and falling": {"loss": lambda n: 0.999**n, "readable": False},
    "a curriculum": {**WILD, "loss": switch(400, 1e-4, 0.9)},
    "a spike": {**BLOWN, "loss": lambda n: 50 if 400 <= n < 700 else 0.3},
    "a spike at the end": {**BLOWN, "loss": switch(850, 0.3, 50)},
    "new data, and weights that stay": {"loss": BLOWN["loss"]},
    "told to climb": {**WILD, "maximizes": True},
    "a term that is subtracted": {**BLOWN, "total": lambda n: 1 - n / 100},
    "a TD loss by hand": {**WILD, "norm": BLOWN["norm"], "readable": False, "steps": 490},
    "rescued by Adam": {**FADED, "delta": 1e-3},
    "a shallower fade": {**FADED, "gradients": fading(4)},
    "one parameter": {**FADED, "gradients": [1e-9, *fading(4)[1:]]},
    "a scaled branch": {**FADED, "gradients": [1e-9] * 4 + [1.0] * 6},
    "a faded tower beside a sound one": {**FADED, "loss": 0.5},
    "zero gradients": {**FADED, "gradients": [0.0] * 9 + [1.0]},
    "it recovers": {**FADED, "gradients": switch(150, fading(10), fading(2))},
}


@pytest.mark.parametrize(("rule", "name"), [(r, name) for r in FAULTS for name in FAULTS[r]])
def test_a_fault_gives_one_finding(rule, name):
    assert rules_of(course(**FAULTS[rule][name])) == [rule]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_look_alike_leaves_nothing_to_read(name):
    assert judged(course(**HEALTHY[name])) == ([], [])


def test_a_divergence_dates_from_its_rise_and_not_from_the_next_sample():
    (finding,), _ = judged(course(**BLOWN, steps=520, gap=switch(470, 65, 5)))
    assert (finding.rule, finding.step) == ("loss-divergence", 400)


def test_a_flat_loss_with_no_targets_is_listed_as_unchecked():
    findings, (text,) = judged(course(1.0, readable=False))
    assert findings == [] and text.startswith("not-learning: the loss of net0 has not fallen")


def test_each_model_is_judged_apart():
    (finding,), _ = judged(course(1.0), course(0.2, start=900, track=1))
    assert (finding.subjects, finding.step, finding.line) == (["net0"], 0, 7)


@pytest.mark.parametrize("first", [{"loss": 1.0}, BLOWN])
def test_a_model_that_a_new_optimizer_mends_is_quiet(first):
    assert rules_of(course(**first), course(0.2, start=900, track=1, model=0)) == []
    unsampled = (r for r in course(0.2, 20, 900, track=1, model=0) if type(r) is not LossSample)
    assert rules_of(course(**first), unsampled) == []


def test_a_range_test_is_quiet_once_other_training_follows():
    sweep = list(course(**BLOWN, lr=lambda n: 1e-6 * 1.02**n))
    assert rules_of(sweep) == ["loss-divergence"]
    assert rules_of(sweep, course(0.2, start=900, track=1)) == []


def test_a_flat_loss_gives_way_to_a_cause_that_comes_later():
    assert rules_of(course(1.0, lr=switch(700, 0.1, 0.0))) == ["zero-lr"]


def test_the_likeliest_cause_comes_from_the_run():
    raw = BatchTensor(name="x", shape=[8, 4], dtype="float32", low=0.0, high=255.0)
    setup = Setup(step=0, model="net0", trainable=1, frozen=0, batch=[raw])

    def remedy(*courses):
        return judged(*courses)[0][0].remedy

    assert "raise the learning rate" in remedy(course(1.0, delta=1e-7))
    assert "Standardise" in remedy([setup], course(1.0))
    assert "goes with its label" in remedy(course(1.0))
    assert "nearer to 0.01" in remedy(course(**BLOWN, lr=switch(400, 0.01, 1.0)))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(not_learning, "FLAT_STEPS", 120)
    torch.manual_seed(0)


@pytest.mark.parametrize("lagged", [False, True])
def test_of_two_models_in_one_loop_the_one_with_shuffled_labels_is_found(impatient, lagged):
    sound, shuffled = nn.Linear(4, 3), nn.Linear(4, 3)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.3) for model in (sound, shuffled)]
    with watching(checks=[ConstantLossCheck], lagged=lagged) as run:
        for _ in range(160):
            x = torch.randn(64, 4)
            labels = x[:, :3].argmax(1)
            update(optimizers[0], F.cross_entropy(sound(x), labels))
            update(optimizers[1], F.cross_entropy(shuffled(x), labels.flip(0)))
        assert run.of(Suspicion) and not run.findings
    assert [(f.rule, f.subjects) for f in run.findings] == [("not-learning", ["shuffled"])]


@pytest.mark.parametrize("freezes", [False, True])
def test_a_critic_at_chance_is_quiet(impatient, freezes):
    generator, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    makes, judges = (torch.optim.SGD(m.parameters(), lr=0.05) for m in (generator, critic))
    labels = torch.arange(32.0)[:, None] % 2
    with watching(checks=[ConstantLossCheck]) as run:
        for step in range(200):
            verdicts = critic.requires_grad_()(torch.randn(32, 2))
            update(judges, F.binary_cross_entropy_with_logits(verdicts, labels))
            if step % 5 == 4:
                fake = generator(torch.randn(8, 2))
                update(makes, F.softplus(-critic.requires_grad_(not freezes)(fake)).mean())
    assert (run.findings, run.unchecked) == ([], [])


def test_a_deep_sigmoid_net_loses_its_gradient():
    torch.manual_seed(0)
    model = nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(6, 6), nn.Sigmoid())))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-3)
    with watching(checks=[ConstantLossCheck]) as run:
        for _ in range(130):
            x = torch.randn(16, 6)
            update(optimizer, F.mse_loss(model(x), x.sigmoid()))
    (finding,) = run.findings
    assert (finding.rule, finding.subjects[:2]) == ("vanishing-gradient", ["0.weight", "2.weight"])


def test_a_rate_that_jumps_blows_the_loss_up():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watching(checks=[ConstantLossCheck]) as run:
        for step in range(190):
            optimizer.param_groups[0]["lr"] = 0.1 if step < 70 else 30.0
            x = torch.randn(64, 4)
            update(optimizer, F.l1_loss(model(x), x[:, :1]))
    (finding,) = run.findings
    assert finding.rule == "loss-divergence" and 70 <= finding.step <= 85
