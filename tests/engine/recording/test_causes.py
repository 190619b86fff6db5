"""`tui diff` on pairs of real runs that differ in one known way."""

import functools
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import engine
from engine.probe.checks.evaluation.check import EvaluationCheck
from engine.probe.checks.layers.check import LayersCheck
from engine.probe.checks.setup.check import SetupCheck
from engine.probe.checks.setup.checksums import ChecksumCheck
from engine.probe.checks.setup.settings import OptimizerSettingsCheck
from engine.probe.checks.setup.start import StartCheck
from engine.recording.comparison import Comparison
from engine.records.batches import BatchChecksums
from engine.records.layers import LayerPrints
from engine.records.setup import Environment, ModelStart, OptimizerSettings
from tests.support.watching import watching
from tui.reports.difference import lines

CHECKS = (SetupCheck, StartCheck, ChecksumCheck, OptimizerSettingsCheck, LayersCheck)
CHECKS += (EvaluationCheck,)
FINGERPRINTS = (BatchChecksums, LayerPrints, Environment, ModelStart, OptimizerSettings)
CHANGE_STEP = 5


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: 2 * gradient)


class Net(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job = SimpleNamespace(options=job)
        self.fc1, self.norm = nn.Linear(job.features, job.width), nn.LayerNorm(job.width, job.eps)
        self.drop = nn.Dropout(job.dropout)
        self.add_module(job.head, nn.Linear(job.width, 4))

    def forward(self, x):
        job = self.job.options
        hidden = self.drop(getattr(F, job.activation)(self.norm(self.fc1(x))))
        return getattr(self, job.head)(Doubled.apply(hidden) if job.wrong_backward else hidden)


@dataclass(frozen=True)
class Job:
    seed: int = 0
    steps: int = 9
    features: int = 8
    width: int = 16
    head: str = "head"
    eps: float = 1e-5
    dropout: float = 0.0
    activation: str = "relu"
    wrong_backward: bool = False
    permuted: bool = False
    frozen: bool = False
    left_out: int = 0  # the first parameters, which the optimizer is not given
    loss: str = "torch"
    smoothing: float = 0.0
    microbatches: int = 1
    summed: bool = False
    clip: float | None = None
    optimizer: str = "AdamW"
    settings: tuple = ()
    loader: bool = False
    evaluates: bool = False
    logs: tuple = ()
    change: str = ""  # what happens at `CHANGE_STEP`
    lagged: bool = False


def changed(job, x, y):
    return {
        "inputs": (x + 0.1, y),
        "labels": (x, y.roll(1)),
        "rows": (x.roll(1, 0), y),
        "order": (x.roll(1, 0), y.roll(1)),
        "flip": (x.flip(1), y),
        "one value": (x.index_put((torch.tensor(3), torch.tensor(1)), torch.tensor(9.0)), y),
        "nan": (x * torch.nan, y),
    }.get(job.change, (x, y))


def train(job):
    torch.manual_seed(job.seed)
    model = Net(job)
    model.fc1.requires_grad_(not job.frozen)
    if job.permuted:
        model.head.weight.data.copy_(model.head.weight.data.roll(1, 0))
    torch.manual_seed(1)
    xs, ys = torch.randn(12, 16, job.features), torch.randint(4, (12, 16))
    for step in range(CHANGE_STEP, 12):
        xs[step], ys[step] = changed(job, xs[step], ys[step])
    loader = DataLoader(TensorDataset(xs.flatten(0, 1), ys.flatten()), 16)
    kind = getattr(torch.optim, job.optimizer, None)
    weights = list(model.parameters())[job.left_out :]
    optimizer = kind and kind(weights, **{"lr": 0.01, **dict(job.settings)})
    batches = loader if job.loader else zip(xs, ys, strict=True)
    for step, (x, y) in zip(range(job.steps), batches, strict=False):
        if step == CHANGE_STEP:
            change(job, model, optimizer, xs[0], ys[0])
        model.zero_grad()
        for part, labels in zip(x.chunk(job.microbatches), y.chunk(job.microbatches), strict=True):
            if job.loss == "torch":
                loss = F.cross_entropy(model(part), labels, label_smoothing=job.smoothing)
            else:
                loss = -model(part).log_softmax(1)[range(len(labels)), labels].mean()
            (loss if job.summed else loss / job.microbatches).backward()
        if job.clip:
            nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        if optimizer:
            optimizer.step()
        else:
            for weight in model.parameters():
                weight.data -= dict(job.settings).get("lr", 0.01) * weight.grad
        if job.logs:
            engine.log(**dict(job.logs))


def change(job, model, optimizer, x, y):
    if job.evaluates:
        model.eval()
        with torch.no_grad():
            F.cross_entropy(model(x), y.roll(1) if job.change == "test labels" else y)
        model.train(job.change != "eval mode")
    if job.change in ("lr", "betas"):
        optimizer.param_groups[0][job.change] = {"lr": 0.001, "betas": (0.5, 0.9)}[job.change]
    elif job.change == "eps":
        model.norm.eps = 0.1
    elif job.change == "clamp":
        model.fc1.weight.data.clamp_(-0.1, 0.1)


@functools.cache
def recorded(job):
    with watching(checks=CHECKS, lagged=job.lagged) as run:
        train(job)
    return run.records


def compared(both, only_b, **tolerance):
    return Comparison(recorded(Job(**both)), recorded(Job(**both | only_b)), **tolerance).read()


def cause_of(found):
    return found.parting and found.parting.cause[:3]


SGD, BY_HAND, WIDE = {"optimizer": "SGD"}, {"optimizer": "by hand"}, {"features": 600}
CASES = [
    ({}, {"seed": 1}, ("weights", 0, "fc1.weight")),
    ({}, {"permuted": True}, ("weights", 0, "head.weight")),
    ({}, {"width": 32}, ("weights", 0, "fc1.weight")),
    ({}, {"change": "inputs"}, ("data", 5, "x")),
    ({}, {"change": "rows"}, ("data", 5, "x")),
    ({}, {"change": "nan"}, ("data", 5, "x")),
    ({}, {"change": "labels"}, ("data", 5, "labels")),
    ({"lagged": True}, {"change": "labels"}, ("data", 5, "labels")),
    (WIDE, {"change": "flip"}, ("data", 5, "x")),
    (WIDE, {"change": "one value"}, ("data", 5, "x")),
    ({"loss": "by hand", "loader": True}, {"change": "labels"}, ("data", 5, "labels")),
    ({"loss": "by hand"}, {"change": "labels"}, ("unknown", 5, None)),
    ({}, {"eps": 1e-3}, ("forward", 0, "norm")),
    (SGD, {"eps": 1e-6}, ("forward", 0, "norm")),
    ({}, {"activation": "gelu"}, ("forward", 0, "norm.relu()")),
    ({}, {"dropout": 0.5}, ("forward", 0, "drop")),
    ({"dropout": 0.5, "evaluates": True}, {"change": "eval mode"}, ("forward", 5, "drop")),
    ({}, {"change": "eps"}, ("forward", 5, None)),
    ({}, {"smoothing": 0.1}, ("forward", 0, "loss")),
    ({}, {"change": "clamp"}, ("unknown", 5, None)),
    ({}, {"clip": 0.1}, ("gradient", 0, "clipping")),
    ({}, {"wrong_backward": True}, ("gradient", 0, "norm.weight")),
    ({}, {"frozen": True}, ("gradient", 0, "fc1.bias")),
    ({}, {"settings": (("lr", 0.02),)}, ("optimizer", 0, "lr")),
    ({}, {"change": "lr"}, ("optimizer", 5, "lr")),
    ({}, {"settings": (("betas", (0.9, 0.95)),)}, ("optimizer", 0, "betas")),
    ({}, {"change": "betas"}, ("optimizer", 5, "betas")),
    ({}, {"settings": (("weight_decay", 0.1),)}, ("optimizer", 0, "weight_decay")),
    (SGD, {"settings": (("momentum", 0.9),)}, ("optimizer", 0, "momentum")),
    ({}, {"left_out": 1}, ("optimizer", 0, "fc1.weight")),
    ({}, SGD, ("optimizer", 0, "class")),
    ({}, BY_HAND, ("optimizer", 0, "class")),
    (BY_HAND, {"settings": (("lr", 0.02),)}, ("optimizer", 0, None)),
    (SGD, {"microbatches": 4, "summed": True}, ("forward", 0, None)),
    (SGD, {"microbatches": 4, "change": "labels"}, ("data", 5, "labels")),
    (SGD, {"settings": (("foreach", True),), "change": "inputs"}, ("data", 5, "x")),
    ({}, {"head": "out", "eps": 1e-3}, ("forward", 0, "norm")),
    ({"evaluates": True}, {"change": "test labels"}, ("unknown", 4, "eval_loss")),
    ({"logs": (("val_acc", 1),)}, {"logs": (("val_acc", 0),)}, ("unknown", 0, "val_acc")),
    ({}, {"steps": 6}, ("unknown", 6, None)),
    ({}, {"lagged": True}, None),
    ({}, {"head": "out"}, None),
    ({}, {"loader": True, "evaluates": True}, None),
    ({"change": "nan"}, {"lagged": True}, None),
    (SGD, {"microbatches": 4}, None),
    (SGD, {"change": "order"}, None),
    (SGD, BY_HAND, None),
    ({"logs": (("tokens_per_s", 1), ("t", 1))}, {"logs": (("tokens_per_s", 2), ("t", 2))}, None),
]


@pytest.mark.parametrize(("both", "only_b", "expected"), CASES, ids=str)
def test_the_cause(both, only_b, expected):
    assert cause_of(compared(both, only_b)) == expected


@pytest.mark.parametrize(("both", "only_b", "expected"), CASES, ids=str)
def test_without_fingerprints_a_cause_is_right_or_unknown(both, only_b, expected):
    runs = recorded(Job(**both)), recorded(Job(**both | only_b))
    found = Comparison(*([r for r in run if not isinstance(r, FINGERPRINTS)] for run in runs))
    cause = cause_of(found.read())
    assert (cause and cause[0]) in ((expected[0], "unknown") if expected else (None,))


def test_rounding_is_no_cause():
    assert cause_of(compared(SGD, {"microbatches": 4}, rtol=0, atol=0)) == ("unknown", 0, None)


def test_a_wide_tolerance_passes_over_a_small_cause():
    found = compared(SGD, {"eps": 2e-5, "change": "inputs"}, rtol=1e-2)
    assert cause_of(found) == ("data", 5, "x")


def test_the_rank_whose_batch_differs_is_blamed_and_not_those_that_get_its_gradients():
    def ranks(*jobs):
        return [replace(r, rank=rank) for rank, job in enumerate(jobs) for r in recorded(job)]

    found = Comparison(ranks(Job(), Job()), ranks(Job(clip=0.1), Job(seed=1))).read()
    assert (found.parting.rank, found.parting.cause.kind) == (1, "weights")


def test_the_setups_and_later_results_are_shown():
    text = "\n".join(lines(compared({"evaluates": True}, {"eps": 1e-3, **SGD}), ""))
    assert "\n  eval_loss at step 4: " in text
    assert "\n  optimizer: AdamW in A, SGD in B\n" in text
    assert text.endswith("\n  norm: eps=1e-05 in A, eps=0.001 in B")


def test_batches_that_differ_to_no_effect_are_mentioned():
    assert compared(SGD, {"change": "order"}).harmless()[:2] == ("data", 5)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"rate": 0.2}, ("optimizer", 0, "lr")),
        ({"eps": 0.1}, ("forward", 0, "maker.1")),
        ({"shift": 1.0}, ("data", 0, None)),
    ],
)
def test_in_a_gan_a_models_output_is_not_taken_for_data(change, expected):
    def run(rate=0.1, eps=1e-5, shift=0.0):
        with watching(checks=CHECKS) as watched:
            torch.manual_seed(0)
            maker, critic = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4, eps)), nn.Linear(4, 1)
            first = torch.optim.SGD(critic.parameters(), rate)
            second = torch.optim.SGD(maker.parameters(), 0.1)
            for _ in range(3):
                fake = maker(torch.randn(16, 4))
                first.zero_grad()
                F.softplus(-critic(torch.randn(16, 4) + shift)).mean().backward()
                F.softplus(critic(fake.detach())).mean().backward()
                first.step()
                second.zero_grad()
                F.softplus(-critic(fake)).mean().backward()
                second.step()
        return watched.records

    assert cause_of(Comparison(run(), run(**change)).read()) == expected
