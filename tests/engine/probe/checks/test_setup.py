"""What is being trained, and on what."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from engine.probe.checks.setup import batch
from engine.probe.checks.setup.check import SetupCheck
from engine.probe.checks.setup.folding import MAX_ROWS, Kind, Weight, folded
from engine.records.setup import Setup
from tests.support.watching import watching


def watched(**options):
    return watching(checks=[SetupCheck], **options)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def rows(setup):
    return [(row.name, row.weights, row.trainable) for row in setup.modules]


def tensors(setup):
    return [(t.name, t.shape, t.dtype, t.low, t.high) for t in setup.batch]


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.mix, self.head = (
            nn.Embedding(20, 4),
            nn.Linear(4, 4),
            nn.Linear(4, 20, False),
        )
        self.head.weight = self.wte.weight

    def forward(self, idx, targets=None, labels=None):
        logits = self.head(self.mix(self.wte(idx)))
        if labels is not None:
            logits, targets = logits[:, :-1], labels[:, 1:]
        return F.cross_entropy(logits.reshape(-1, 20), targets.reshape(-1))


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize(("name", "share"), [("targets", 4 / 12), ("labels", 4 / 10)])
def test_a_model_that_computes_its_own_loss(lagged, name, share):
    ids = torch.arange(3, 15).view(2, 6)
    targets = ids.clone()
    targets[:, 4:] = -100
    with watched(lagged=lagged) as run:
        model = Language()
        model.wte.requires_grad_(False)
        optimizer = sgd(model)
        for _ in range(30):
            update(optimizer, model(ids, **{name: targets}))
    (setup,) = run.of(Setup)
    assert (setup.step, setup.model, setup.trainable, setup.frozen) == (0, "model", 20, 80)
    assert rows(setup) == [("mix", 20, True), ("wte", 80, False)]
    assert tensors(setup) == [("idx", [2, 6], "int64", 3, 14), (name, [2, 6], "int64", -100, 12)]
    assert setup.ignored_label_share == share


def test_a_change_is_told_at_its_step_and_a_cast_soon_after():
    with watched() as run:
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        optimizer = sgd(model)
        for step in range(60):
            model[0].requires_grad_(7 <= step < 13)
            model.to(torch.float64 if step >= 30 else torch.float32)
            update(optimizer, model(torch.full((4, 2), step + 1.0).to(model[0].weight)).mean())
    found = run.of(Setup)
    assert [(setup.step, setup.frozen) for setup in found] == [(0, 6), (7, 0), (13, 6), (40, 6)]
    assert {row.dtype for row in found[-1].modules} == {"float64"}
    assert all(tensors(setup) == [("input", [4, 2], "float32", 1, 1)] for setup in found)


def test_a_root_that_is_never_called():
    x, y = torch.arange(16.0).view(8, 2), torch.arange(8) % 2
    with watched() as run:
        system = nn.Module()
        system.encoder, system.head = nn.Linear(2, 3), nn.Linear(3, 2)
        system.unused = nn.Linear(1, 1).requires_grad_(False)
        update(sgd(system), nn.CrossEntropyLoss()(system.head(system.encoder(x)), y))
    (setup,) = run.of(Setup)
    assert rows(setup) == [("{encoder,head}", 17, True), ("unused", 2, False)]
    assert tensors(setup) == [("input", [8, 2], "float32", 0, 15), ("target", [8], "int64", 0, 1)]
    assert (setup.model, setup.ignored_label_share) == ("system", 0)


def test_a_frozen_model_beside_the_trained_one_and_tensors_with_no_model():
    with watched() as run:
        table, head = nn.Embedding(5, 2).requires_grad_(False), nn.Linear(2, 1)
        scale = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([*head.parameters(), scale], lr=0.1)
        update(optimizer, (head(table(torch.arange(5))) * scale).sum())
    counts = {setup.model: (setup.trainable, setup.frozen) for setup in run.of(Setup)}
    assert counts == {"head": (3, 0), "table": (0, 10), "": (3, 0)}


def test_halves_that_are_frozen_in_turn_are_no_change():
    with watched() as run:
        gan = nn.Module()
        gan.maker, gan.critic = nn.Linear(2, 2), nn.Linear(2, 1)
        turns = [(sgd(gan.critic), gan.critic), (sgd(gan.maker), gan.maker)]
        for optimizer, half in turns * 50:
            gan.requires_grad_(False)
            half.requires_grad_(True)
            update(optimizer, gan.critic(gan.maker(torch.ones(4, 2))).mean())
    assert [(setup.step, setup.frozen) for setup in run.of(Setup)] == [(0, 0)]


@pytest.mark.parametrize("models", [1, 2])
def test_it_rests_but_sees_a_later_model_from_its_first_batch(monkeypatch, models):
    looks, look = [], SetupCheck._look
    monkeypatch.setattr(SetupCheck, "_look", lambda *args: looks.append(look(*args)))
    with watched() as run:
        nets = [nn.Linear(2, 1) for _ in range(models)]
        for net, optimizer in [(net, sgd(net)) for net in nets] * 100:
            update(optimizer, net(torch.ones(4, 2)).mean())
        assert len(looks) < 20
        late = nn.Linear(3, 1)
        optimizer = sgd(late)
        for step in range(70):
            update(optimizer, late(torch.full((4, 3), float(step))).mean())
    setup = run.of(Setup)[-1]
    # Where the weights that are reached change at each backward, it waits for a planned look.
    assert setup.model == "late" and (setup.batch[0].high == 0 or models == 2)


def test_no_range_gives_a_samples_contents_away():
    with watched() as run:
        model = nn.Linear(8, 1)
        x = torch.tensor([[0.0] * 7 + [73_412.5]])
        update(sgd(model), F.mse_loss(model(x), torch.tensor([[41.0]])))
    (setup,) = run.of(Setup)
    assert [(t.low, t.high) for t in setup.batch] == [(0, 73_400), (None, None)]
    assert setup.ignored_label_share is None


def test_the_batch_is_the_trained_one_after_many_other_calls_and_is_not_kept(monkeypatch):
    described = []
    monkeypatch.setattr(batch, "dtype_name", lambda dtype: described.append(dtype) or "float32")
    with watched() as run:
        model = nn.Linear(2, 1)
        optimizer = sgd(model)
        for _ in range(300):
            model(torch.ones(1, 2))
        for _ in range(50):
            x = torch.ones(16, 2)
            update(optimizer, model(x).mean())
        references = [weakref.ref(model), weakref.ref(x)]
        del model, optimizer, x
        gc.collect()
        assert [reference() for reference in references] == [None, None]
    assert run.of(Setup)[0].batch[0].shape == [16, 2] and len(described) == 4


def test_odd_inputs_are_described_as_far_as_they_can_be():
    class Any(nn.Linear):
        def forward(self, *parts):
            return self.weight.sum()

    odd = {
        "meta": torch.empty(9, device="meta"),
        "sparse": torch.eye(9).to_sparse(),
        "empty": torch.empty(0, 3),
        "complex": torch.ones(9, dtype=torch.complex64),
        "nested": torch.nested.nested_tensor([torch.ones(9), torch.ones(2)], layout=torch.jagged),
        "mask": torch.arange(9) > 3,
        "half": torch.arange(18.0).bfloat16()[::2],
    }
    with watched() as run:
        model = Any(1, 1)
        update(sgd(model), model(odd, None, "text", torch.tensor(3)))
    ranges = {t.name.removeprefix("input 0."): t.high for t in run.of(Setup)[0].batch}
    assert ranges == dict.fromkeys(odd) | {"mask": 1, "half": 16}


def test_lora_folds_into_a_few_names():
    names = ["embed.weight"]
    for layer in range(12):
        names += [f"layers.{layer}.{part}.weight" for part in ("attn.k", "mlp.up", "mlp.down")]
        parts = ("base", "lora_A.default", "lora_B.default") if layer != 3 else ("base",)
        names += [f"layers.{layer}.attn.{to}.{part}.weight" for to in "qv" for part in parts]
    found = folded(Weight(name, 1, Kind("lora" in name, "bfloat16")) for name in names)
    assert [(row.name, row.weights) for row in found] == [
        ("layers.{0-2,4-11}.attn.{q,v}.{lora_A,lora_B}", 44),
        ("embed", 1),
        ("layers.{0-2,4-11}.attn.k", 11),
        ("layers.{0-2,4-11}.attn.{q,v}.base", 22),
        ("layers.{0-2,4-11}.mlp", 22),
        ("layers.3", 5),
    ]


def test_a_model_with_no_pattern_is_bounded_and_still_adds_up():
    weights = [
        Weight(f"m{n}.{part}{n}", n, Kind(part == "a", "float32"))
        for n in range(99)
        for part in "ab"
    ]
    found = folded(weights)
    assert len(found) == 2 * (MAX_ROWS + 1) and sum(row.weights for row in found) == 99 * 98
