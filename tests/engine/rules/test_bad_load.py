import copy
import io
import math

import pytest
import torch
from torch import nn

from engine.probe.checks.bad_load.first_loss import FirstLossCheck
from engine.probe.checks.bad_load.fresh_optimizer import FreshOptimizerCheck
from engine.probe.checks.bad_load.keys import SkippedKeysCheck
from engine.probe.checks.bad_load.pairing import pair
from engine.records.loads import FirstLoss
from engine.records.run import Hello
from tests.support.loops import Script, each_lag
from tests.support.models import mlp, train_step
from tests.support.watching import watching

CHECKS = [SkippedKeysCheck, FreshOptimizerCheck, FirstLossCheck]


def through_a_file(content):
    torch.save(content, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def prefixed(weights, prefix="module."):
    return {prefix + key: value for key, value in weights.items()}


def messages(run):
    return [finding.message for finding in run.findings if finding.rule == "bad-load"]


@each_lag
def test_skipped_keys_point_at_the_load(tmp_path, lagged):
    body = """
    saved = {"module." * FAULTY + k: v for k, v in copy.deepcopy(model).state_dict().items()}
    model.load_state_dict(saved, strict=False)  # origin
    train(2)
    """
    script = Script(tmp_path, body)
    finding = script.only_finding(checks=CHECKS, lagged=lagged)
    assert (finding.rule, finding.line) == ("bad-load", script.origin)
    assert finding.message.startswith("0 of the checkpoint's 4 keys went into Sequential; 4 ")
    assert "without `module.`" in finding.message and "0.weight" in finding.subjects


def test_a_bad_load_with_no_training_says_no_hello():
    with watching(checks=CHECKS) as run, torch.inference_mode():
        wrapped = nn.ModuleDict({"net": mlp(4, 1, nn.BatchNorm1d(8))})
        wrapped.load_state_dict(mlp(4, 1, nn.BatchNorm1d(8)).state_dict(), strict=False)
        wrapped.double()
    assert "with `net.`" in messages(run)[0] and not run.of(Hello)


def test_the_dict_around_the_weights():
    model = mlp(4, 1, nn.BatchNorm1d(8))
    with watching(checks=CHECKS) as run:
        model.load_state_dict({"epoch": 3, "model": model.state_dict()}, strict=False)
    assert "changed nothing" in messages(run)[0] and "['model']" in run.findings[0].remedy


def test_an_earlier_checkpoint_does_not_excuse_a_skipped_one():
    model = mlp()
    with watching(checks=CHECKS) as run:
        model.load_state_dict(through_a_file(mlp().state_dict()))
        model.load_state_dict(prefixed(through_a_file(mlp().state_dict())), strict=False)
    assert len(messages(run)) == 1


def retried(model, weights):
    model.load_state_dict(prefixed(weights), strict=False)
    model.load_state_dict(copy.deepcopy(weights))


def tried_both_ways(model, weights):
    model.load_state_dict(weights)
    model.load_state_dict(prefixed(weights), strict=False)


def finished_by_hand(model, weights):
    model.load_state_dict(prefixed(weights), strict=False)
    for key, tensor in model.state_dict().items():
        tensor.copy_(weights[key])


def with_a_teacher(model, weights):
    student = {key: value for key, value in weights.items() if key.startswith("0.")}
    model.load_state_dict(student | prefixed(copy.deepcopy(student), "teacher."), strict=False)


def in_shards(model, weights):
    for shard in ({"0.bias": weights["0.bias"]}, {"another.stage": torch.ones(1)}):
        model.load_state_dict(shard, strict=False)


def offered_to_each_part(model, weights):
    for part in (nn.Linear(2, 2), model):
        part.load_state_dict(weights, strict=False)


@pytest.mark.parametrize(
    "load",
    [retried, tried_both_ways, finished_by_hand, with_a_teacher, in_shards, offered_to_each_part],
)
def test_lenient_loads_that_are_right(load):
    model = mlp()
    with watching(checks=CHECKS) as run:
        load(model, mlp().state_dict())
        model(torch.ones(4))
    assert run.findings == []


def test_pairing_keeps_layers_and_shapes_apart():
    names = [f"layers.{layer}.experts.{n}.weight" for layer in range(20) for n in range(20)]
    skipped = {name.replace("experts", "_orig_mod.experts"): (2, 2) for name in names}
    unfilled = dict.fromkeys(names, (2, 2)) | {names[7]: (3, 2)}
    pairs, extra, lacking = pair(skipped, unfilled)
    assert (len(pairs), extra, lacking) == (399, ["_orig_mod"], [])
    assert all(key.replace("_orig_mod.", "") == other for key, other in pairs)


def adam(module, lr=0.01):
    return torch.optim.Adam(module.parameters(), lr=lr)


def train_at(rates, model, optimizer):
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        train_step(model, optimizer)


FALLING = [0.005 * 0.99**step for step in range(1, 13)]


@each_lag
@pytest.mark.parametrize(
    ("rates", "build", "is_fault"),
    [
        (FALLING, adam, True),
        ([0.01, *FALLING], adam, True),
        ([0.005] * 12, adam, False),
        (FALLING[::-1], adam, False),
        ([rate / 2 for rate in FALLING], adam, False),
        (FALLING, lambda model: adam(model, FALLING[0]), False),
        (FALLING, lambda model: torch.optim.SGD(model.parameters(), momentum=0.9), False),
    ],
    ids=["goes on", "set late", "constant", "warm-up", "lower", "from its peak", "another kind"],
)
def test_a_fresh_optimizer_by_its_rate(rates, build, is_fault, lagged):
    old, model = mlp(), mlp()
    train_at([0.005], old, optimizer := adam(old))
    with watching(checks=CHECKS, lagged=lagged) as run:
        saved = through_a_file({"model": old.state_dict(), "optimizer": optimizer.state_dict()})
        model.load_state_dict(saved["model"])
        del saved
        train_at(rates, model, build(model))
    assert (
        messages(run)
        == ["The run resumes from a checkpoint, but Adam starts with no state."] * is_fault
    )


@pytest.mark.parametrize(("saves", "restores"), [(2, 2), (2, 1), (1, 1), (2, 0)])
def test_one_of_two_optimizers_is_left_behind(saves, restores):
    def train(models, optimizers):
        for model, optimizer in zip(models, optimizers, strict=True):
            train_step(model, optimizer)

    old, models = [mlp(), mlp()], [mlp(), mlp()]
    train(old, optimizers := [adam(model) for model in old])
    states = {"models": old, "optimizers": optimizers[:saves]}
    states = {key: [part.state_dict() for part in parts] for key, parts in states.items()}
    with watching(checks=CHECKS) as run:
        saved, optimizers = through_a_file(states), [adam(model) for model in models]
        parts, states = [*models, *optimizers[:restores]], [*saved["models"], *saved["optimizers"]]
        for part, state in zip(parts, states, strict=False):
            part.load_state_dict(state)
        train(models, optimizers)
    assert len(messages(run)) == (restores == 1)


def trained(model, inputs, labels, steps=50):
    """Its optimizer's state, which has counted that many steps."""
    optimizer = adam(model, 0.2)
    for _ in range(12):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    state = optimizer.state_dict()
    for entry in state["state"].values():
        entry["step"].fill_(steps)
    return state


def resumed(model, state, inputs, labels, **options):
    with watching(checks=CHECKS, **options) as run:
        adam(model).load_state_dict(state)
        nn.functional.cross_entropy(model(inputs), labels).backward()
    return run


@each_lag
@pytest.mark.parametrize(
    ("relabel", "steps", "is_fault"),
    [
        (lambda labels: (labels + 1) % 4, 50, True),
        (lambda labels: labels, 50, False),
        (lambda labels: (labels + 1) % 4, 12, False),
        (lambda labels: labels + 4, 50, False),
        (lambda labels: labels[torch.randperm(64)], 50, False),
    ],
    ids=["renamed", "the same", "hardly trained", "new classes", "overfitted"],
)
def test_class_ids(relabel, steps, is_fault, lagged):
    model, labels = nn.Linear(4, 8), torch.arange(64) % 4
    inputs = 3 * torch.eye(4)[labels]
    state = trained(model, inputs, labels, steps)
    run = resumed(model, state, inputs, relabel(labels), lagged=lagged)
    assert len(run.of(FirstLoss)) == 1
    assert ["class ids" in message for message in messages(run)] == [True] * is_fault


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(12, 12)

    def forward(self, ids):
        return self.table(ids).transpose(1, 2)


def test_token_ids_and_the_loss_that_is_reported():
    model, ids = Bigram(), torch.randint(12, (4, 30))
    state = trained(model, ids, (ids + 1) % 12)
    assert resumed(model, state, ids, (ids + 1) % 12).findings == []
    labels = torch.randint(12, (4, 30))
    labels[:, :10] = -100
    run = resumed(model, state, ids, labels)
    (record,), expected = run.of(FirstLoss), nn.functional.cross_entropy(model(ids), labels).item()
    assert (record.rows, record.loss) == (80, pytest.approx(expected))
    assert f"would give {math.log(12):.3g}: the token ids" in messages(run)[0]
