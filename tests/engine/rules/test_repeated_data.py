"""`repeated-data` on faulty loops and on their healthy twins."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data

from engine.probe.checks.repeated_data import RepeatedDataCheck
from engine.records.batches import BatchDigests, LoaderInfo
from engine.records.loop import Step
from engine.rules.judge import Judge
from tests.support.watching import watching

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
TABLE = data.TensorDataset(X, X[:, :1])


def learner():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def fit(batches):
        for x, y, *_ in batches:
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()

    return model, fit


def watched(loop, **options):
    with watching(checks=[RepeatedDataCheck], **options) as run:
        loop(*learner())
    return run


def findings(loop, **options):
    return [f for f in watched(loop, **options).findings if f.rule == "repeated-data"]


def seeded(dataset=TABLE, size=16):
    return data.DataLoader(dataset, size, shuffle=True, generator=torch.Generator().manual_seed(0))


def distributed(set_epoch):
    def loop(_, fit):
        sampler = data.DistributedSampler(TABLE, num_replicas=2, rank=0)
        loader = data.DataLoader(TABLE, 8, sampler=sampler)
        for epoch in range(4):
            sampler.set_epoch(set_epoch(epoch))
            fit(loader)

    return loop


@pytest.mark.parametrize("lagged", [False, True])
def test_a_sampler_whose_epoch_is_never_set(lagged):
    (finding,) = findings(distributed(lambda _: 0), lagged=lagged)
    assert (finding.step, finding.file) == (8, __file__) and "set_epoch" in finding.remedy


def test_a_loader_that_is_built_and_seeded_in_each_epoch():
    def loop(_, fit):
        for _ in range(3):
            fit(seeded(data.TensorDataset(*TABLE.tensors)))

    assert "Seed once" in findings(loop)[0].remedy


def validated(model, fit):
    for _ in range(4):
        fit(data.DataLoader(TABLE, 16, shuffle=True))
        for x, _ in seeded():
            model(x)


def swept(model, fit):
    start = {name: value.clone() for name, value in model.state_dict().items()}
    for _ in range(4):
        model.load_state_dict(start)
        fit(seeded())


def four_times(action):
    return lambda _, fit: [action(fit, turn) for turn in range(4)]


HEALTHY_ORDERS = {
    "set_epoch": distributed(lambda epoch: epoch),
    "set_epoch at the end": distributed(lambda epoch: max(epoch - 1, 0)),
    "no shuffle": four_times(lambda fit, _: fit(data.DataLoader(TABLE, 16))),
    "a full batch": four_times(lambda fit, _: fit(seeded(size=64))),
    "a new model": four_times(lambda *_: learner()[1](seeded())),
    "new data": four_times(lambda fit, task: fit(seeded(data.TensorDataset(X + task, X[:, :1])))),
    "validation": validated,
    "weights put back": swept,
}


@pytest.mark.parametrize("kind", HEALTHY_ORDERS)
def test_an_order_that_may_repeat(kind):
    assert findings(HEALTHY_ORDERS[kind]) == []


class Stream(data.IterableDataset):
    def __init__(self, is_split):
        self.is_split = is_split

    def __iter__(self):
        worker = data.get_worker_info().id
        for at in range(worker, 64, 2) if self.is_split else range(32):
            yield X[at], torch.tensor([at // 16.0]).floor(), worker


class Drawn(data.Dataset):
    def __init__(self):
        self.chance = random.Random(0)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return *TABLE[self.chance.randrange(64)], index


TWICE = [[at, at + 1] for at in range(0, 16, 2) for _ in range(2)]


@pytest.mark.parametrize(
    ("dataset", "options", "advice"),
    [
        (Stream(False), {"batch_size": 4}, "__iter__"),
        (Drawn(), {"batch_size": 4}, "worker_init_fn"),
        (Stream(True), {"batch_size": 4}, None),
        (TABLE, {"batch_sampler": TWICE}, None),
    ],
)
def test_workers(dataset, options, advice):
    loader = data.DataLoader(dataset, num_workers=2, multiprocessing_context="fork", **options)
    found = findings(lambda _, fit: fit(loader))
    assert [advice in finding.remedy for finding in found] == [True] * bool(advice)


USES = {
    "whole": lambda batches: batches,
    "a slice of each": lambda batches: ((x[::2], y[::2]) for x, y in batches),
    "every other": lambda batches: itertools.islice(batches, 0, None, 2),
}


@pytest.mark.parametrize("use", USES)
def test_only_a_rank_that_uses_its_batches_whole_is_compared(use, monkeypatch):
    monkeypatch.setattr("engine.probe.checks.repeated_data.has_process_group", lambda: True)
    run = watched(lambda _, fit: fit(USES[use](data.DataLoader(TABLE, 8))))
    assert [len(set(record.digests)) for record in run.of(BatchDigests)] == [8] * (use == "whole")


@pytest.mark.parametrize(
    ("replicas", "second", "weights", "is_found"),
    [
        ([0, 1], [1, 2, 3, 4], 1.0, True),
        ([0, 1], [5, 6, 7, 8], 1.0, False),
        ([], [1, 2, 3, 4], 1.0, False),  # some of the model is sharded
        (None, [1, 2, 3, 4], 1.0, True),  # averaged by hand
        (None, [1, 2, 3, 4], 2.0, False),  # tensor-parallel by hand
    ],
)
def test_ranks(replicas, second, weights, is_found):
    judge = Judge()
    for step, rank in itertools.product(range(8), range(2)):
        numbers = {"loss": 1.0 + rank, "weight_norm": weights**rank, "delta_norm": 0.1}
        judge.feed(Step(rank=rank, step=step, track=0, track_step=step, grad_norm=1.0, **numbers))
    loader = LoaderInfo(dataset="Images", sampler="SequentialSampler")
    first = BatchDigests(step=0, loader=loader, digests=[1, 2, 3, 4], replica_ranks=replicas)
    judge.feed(first)
    judge.feed(replace(first, rank=1, digests=second))
    assert [f.ranks for f in judge.findings if f.rule == "repeated-data"] == [[0, 1]] * is_found
