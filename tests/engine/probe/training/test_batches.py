"""What the core knows of batches: where they come from, and which one fed a backward."""

import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from engine.probe.control.current import current_step
from engine.probe.training.check import Check
from tests.support.watching import watching


def spy():
    """A check that asks for the rows of every backward, and what it has seen."""
    batches, rows = [], []

    class Spy(Check):
        name = "spy"

        def batch_loaded(self, batch):
            batches.append(batch._replace(content=None))

        def loss_measured(self, backward):
            self.context.read_rows(backward, rows.append)

    return [Spy], batches, rows


def table(count=24):
    torch.manual_seed(0)
    return TensorDataset(torch.randn(count, 5), torch.randint(3, (count,)), torch.arange(count))


def fetching_ahead(loader, count):
    """Copies each batch, as a move to a device does, and keeps some waiting."""
    waiting = []
    for batch in loader:
        waiting.append([tensor.clone() for tensor in batch])
        if len(waiting) > count:
            yield waiting.pop(0)
    yield from waiting


@pytest.mark.parametrize("workers", [0, 2])
def test_each_batch_comes_with_its_pass_position_and_indices(workers):
    checks, batches, _ = spy()
    with watching(checks=checks):
        options = {"num_workers": workers, "persistent_workers": bool(workers)}
        loader = DataLoader(table(), 8, shuffle=True, **options)
        given = [next(iter(loader))[2].tolist(), *(ids.tolist() for *_, ids in loader)]
    assert [list(batch.indices) for batch in batches] == given
    assert [(b.loader_pass.number, b.position) for b in batches] == [(0, 0), (1, 0), (1, 1), (1, 2)]
    is_told = workers and torch.__version__ >= "2.7"  # which worker gave a batch
    assert [b.worker for b in batches] == ([0, 0, 1, 0] if is_told else [None] * 4)
    assert batches[0].loader.shuffles and batches[-1].loader_pass.is_complete


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize("ahead", [0, 1, 4])
def test_rows_belong_to_the_batch_that_fed_the_backward(ahead, lagged):
    checks, batches, rows = spy()
    model, expected = nn.Linear(5, 3), []
    with watching(checks=checks, lagged=lagged):
        validation = DataLoader(table(), 4)
        for x, y, ids in fetching_ahead(DataLoader(table(), 4, shuffle=True), ahead):
            with torch.no_grad():
                expected.append((F.cross_entropy(model(x), y, reduction="none"), ids))
            F.cross_entropy(model(x), y).backward()
            for other, *_ in validation:
                model(other)  # with grad, as by mistake
    assert [each.samples for each in rows] == [ids.tolist() for _, ids in expected]
    for each, (losses, _) in zip(rows, expected, strict=True):
        assert each.losses == pytest.approx(losses.tolist())
    assert {b.loader.sampler: b.loader.trains for b in batches} == {
        "RandomSampler": True,
        "SequentialSampler": False,
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_batch_is_known_again_after_a_cast_and_a_view(dtype):
    checks, _, rows = spy()
    images, model = torch.randn(12, 20, 20).to(dtype), nn.Linear(400, 1)
    with watching(checks=checks):
        for x in DataLoader(images, 6, collate_fn=lambda samples: torch.stack(samples * 2)[6:].mT):
            model(x.float().reshape(6, -1)).square().mean().backward()
    assert [each.samples for each in rows] == [[*range(6)], [*range(6, 12)]]


def by_length(samples):
    return torch.utils.data.default_collate(sorted(samples, key=lambda sample: sample[1]))


@pytest.mark.parametrize("how", ["reordered later", "reordered by collate_fn"])
def test_samples_are_unknown_where_rows_may_have_moved(how):
    checks, _, rows = spy()
    model = nn.Linear(5, 3)
    with watching(checks=checks):
        for x, y, _ in DataLoader(table(), 8, collate_fn=by_length if "collate" in how else None):
            x, y = (x.flip(0), y.flip(0)) if "later" in how else (x, y)
            F.cross_entropy(model(x), y).backward()
    assert [(len(each.losses), each.samples) for each in rows] == [(8, None)] * 3


def masked(p, y):
    losses = F.mse_loss(p, y, reduction="none")
    return (losses * (y > 0.2)).sum() / (y > 0.2).sum(), (losses * (y > 0.2)).sum(1) / (
        y > 0.2
    ).sum(1)


def elementwise(function, **options):
    return lambda p, y: (function(p, y, **options), function(p, y, **options, reduction="none"))


def over_classes(**options):
    return lambda p, y: elementwise(F.cross_entropy, **options)(p, y.argmax(1))


LOSSES = {
    "mse": elementwise(F.mse_loss),
    "l1": elementwise(F.l1_loss),
    "smooth l1": elementwise(F.smooth_l1_loss, beta=0.3),
    "huber": elementwise(F.huber_loss, delta=0.3),
    "soft margin": elementwise(F.soft_margin_loss),
    "bce": lambda p, y: elementwise(F.binary_cross_entropy)(p.sigmoid(), y),
    "logits": elementwise(F.binary_cross_entropy_with_logits, pos_weight=torch.arange(6.0)),
    "classes": over_classes(),
    "soft targets": elementwise(F.cross_entropy),
    "pixels": lambda p, y: over_classes()(p.view(4, 3, 2, 1), y.view(4, 3, 2, 1)),
    "by hand": lambda p, y: (((p - y) ** 2).mean() / 8, (p - y) ** 2),
    "masked": masked,
    "the larger term": lambda p, y: (1e-4 * F.mse_loss(9 * p, y) + F.l1_loss(p, y), (p - y).abs()),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_a_rows_loss_is_what_torch_gives_with_no_reduction(kind):
    checks, _, rows = spy()
    torch.manual_seed(1)
    x, y = torch.randn(4, 5), torch.rand(4, 6)
    with watching(checks=checks, lagged=True):
        loss, each = LOSSES[kind](nn.Linear(5, 6)(x), y)
        loss.backward()
    assert rows[0].losses == pytest.approx(each.reshape(4, -1).mean(1).tolist(), rel=1e-5)


def test_flattened_tokens_are_grouped_by_row_and_ignored_ones_do_not_count():
    checks, _, rows = spy()
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    x, y = torch.randint(9, (3, 5)), torch.randint(9, (3, 5))
    y[0, :3] = y[2] = -100
    with watching(checks=checks):
        logits = model(x)
        F.cross_entropy(logits.view(-1, 9), y.view(-1)).backward()
    totals = F.cross_entropy(logits.transpose(1, 2), y, reduction="none").sum(1)
    assert rows[0].losses == pytest.approx([totals[0].item() / 2, totals[1].item() / 5, 0])
    assert rows[0].shares == pytest.approx((totals / totals.sum()).tolist())


def test_a_loss_whose_rows_cannot_be_told_gives_none():
    checks, _, rows = spy()
    model, x = nn.Linear(5, 3), torch.randn(6, 5)
    with watching(checks=checks):
        F.cross_entropy(model(x)[:4], torch.zeros(4).long()).backward()
        model(x).exp().mean().backward()
        (model(x).exp().mean() + 1e-4 * model(x).square().mean()).backward()
    assert rows == [None] * 3


def test_a_headless_run_keeps_neither_loader_nor_batch_alive():
    model = nn.Linear(5, 3)
    with watching(checks=[]):
        loader = DataLoader(table(), 8)
        for x, y, _ in loader:
            F.cross_entropy(model(x), y).backward()
        x.resize_(1000)  # which `numpy()` would have forbidden
        refs = [weakref.ref(each) for each in (loader, loader.dataset, x, y)]
        del loader, x, y
        gc.collect(0)
        assert [ref() for ref in refs] == [None] * 4


def test_a_dashboard_gets_the_current_batch_and_not_the_next():
    model = nn.Linear(5, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watching(checks=[], await_verdicts=True) as run:
        for x, y, _ in itertools.islice(fetching_ahead(DataLoader(table(), 4), 2), 2):
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
        model(x + 1)
        found = current_step(run.probe.state)
    assert found["batch"][0] is x and torch.equal(found["batch"][1], y)
    assert (found["loss"], found["model"], found["optimizer"]) == (loss.item(), model, optimizer)


@pytest.mark.filterwarnings("ignore:.*nested")
def test_odd_tensors_in_a_batch_pass_unharmed():
    freed = torch.ones(300)
    freed.untyped_storage().resize_(0)
    odd = [freed, torch.eye(2).to_sparse(), torch.nested.nested_tensor([torch.ones(2)])]
    odd += [torch.ones(0), torch.ones(2, device="meta"), torch.tensor(1j), torch.tensor(2.0)]
    checks, batches, _ = spy()
    with watching(checks=checks):
        (given,) = DataLoader([0], collate_fn=lambda _: odd)
    assert given is odd and len(batches) == 1
