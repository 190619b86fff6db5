"""What one step has worked out is used again only for as long as it holds."""

import pytest
import torch
from torch import nn

from engine.probe.graph import saved_counts
from engine.probe.script.frames import PlaceFinder, user_place
from engine.probe.tensors import packing
from engine.probe.tensors.readable import readable
from engine.probe.training.check import Check
from tests.support.models import mlp, sgd, train_step
from tests.support.watching import watching


def norms(tensors):
    return pytest.approx([tensor.double().norm().item() for tensor in tensors], rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_stacked_tensors_keep_their_own_norms_and_changes(dtype):
    shapes = [(), (3, 2), (2, 3), (128, 128), (4, 2, 3, 3)] * 9 + [(5,)]
    tensors = [torch.randn(shape, dtype=dtype) for shape in shapes]
    tensors[4] = tensors[4].contiguous(memory_format=torch.channels_last)
    found, unread = packing.small_norms(tensors)
    assert found == norms(tensors) and not unread
    copies = packing.SmallCopies(packing.plan_for(tensors), tensors)
    moved = [tensor * 2 for tensor in tensors]
    assert copies.subtract(moved) == (norms(tensors), norms(moved))
    for index in (4, 43, 45):
        assert torch.equal(copies.piece(index).flatten().to(dtype), -tensors[index].flatten())


def test_a_plan_serves_tensors_of_the_same_sizes_in_other_shapes():
    packing.small_norms([torch.ones(2, 7)] * 4)
    tensors = [torch.randn(shape) for shape in [(2, 7), (7, 2), (14,), (1, 14)]]
    assert packing.small_norms(tensors)[0] == norms(tensors)


@pytest.mark.parametrize("count", [1, 5])
def test_a_view_of_a_freed_storage_is_not_read(count):
    whole = torch.ones(1000)
    tensors = [torch.ones(8) for _ in range(count - 1)] + [whole[900:908]]
    whole.untyped_storage().resize_(0)
    assert packing.small_norms(tensors)[0] == [None] * count
    assert readable(tensors[-1]) is None


def test_repeated_rows_are_found_anew_when_the_indices_change():
    indices = torch.randint(5000, (1, 2000))
    gradient = torch.sparse_coo_tensor(indices, torch.randn(2000, 3), check_invariants=False)
    for _ in range(2):
        assert [readable(gradient).norm().item()] == norms([gradient.to_dense()])
        gradient._indices().floor_divide_(3)


def test_a_place_is_found_from_any_line_and_depth():
    find = PlaceFinder().find

    def nested():
        return find(), user_place()

    for _ in range(2):
        assert find() == user_place()
        assert find() == user_place()
        assert len(set(nested())) == 1


def test_each_step_has_the_parameters_that_are_active_in_it():
    layers = nn.ModuleList([nn.Linear(2, 1, bias=False) for _ in range(2)])
    with watching() as run:
        optimizer = sgd(layers)
        for chosen in ([0], [0], [1], [0, 1], [1]):
            optimizer.zero_grad()
            sum(layers[index](torch.ones(2)) for index in chosen).backward()
            optimizer.step()
    assert [step.params for step in run.steps] == [[0], [0], [1], [0, 1], [1]]


def test_a_check_gets_an_ignored_hook_again_when_it_asks():
    seen = []

    class Fickle(Check):
        name = "fickle"

        def track_began(self, step):
            self.context.ignore("step_measured")

        def backward_measured(self, facts):
            if facts.step == 2:
                self.context.ignore()

        def step_measured(self, facts):
            seen.append(facts.step)

    model = mlp()
    with watching(checks=[Fickle]):
        optimizer = sgd(model)
        for _ in range(4):
            train_step(model, optimizer)
    assert seen == [2, 3]


class Cropping(nn.Linear):
    rows = None

    def forward(self, data):
        return super().forward(data[: self.rows].clone()).tanh()


def saved_in(rows, kept_rows, monkeypatch):
    """Each pass's saved bytes, and whether they are an estimate."""
    monkeypatch.setattr(saved_counts, "MANY_NODES", 1)
    model = Cropping(2, 2)
    with watching(checks=[]) as run:
        for count, model.rows in zip(rows, kept_rows, strict=True):
            model(torch.ones(count, 2)).sum().backward()
    return [(backward.saved_bytes, backward.saved_estimated) for backward in run.backwards]


def test_a_repeating_graph_is_counted_in_turns_and_at_once_for_new_shapes(monkeypatch):
    counts = saved_in([4] * 19 + [8], [None] * 20, monkeypatch)
    assert counts == [(64, False)] * 6 + [(64, True)] * 11 + [(64, False), (64, True), (128, False)]


def test_a_graph_of_varying_length_has_the_bytes_of_its_length(monkeypatch):
    def saved(lengths):
        cell = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        with watching(checks=[]) as run:
            for length in lengths:
                sum(cell(torch.ones(2, 3)).sum() for _ in range(length)).backward()
        return [b.saved_bytes for b in run.backwards], [b.saved_estimated for b in run.backwards]

    lengths = [3, 3, 7, 2, 5, 9, 4, 4, 12, 2]
    counted, _ = saved(lengths)
    monkeypatch.setattr(saved_counts, "MANY_NODES", 1)
    assert saved(lengths) == (counted, [False] * 8 + [True] * 2)


def test_a_graph_whose_sizes_vary_by_themselves_is_always_counted(monkeypatch):
    kept_rows = [4, 3] + [4] * 10 + [2]
    assert saved_in([4] * 13, kept_rows, monkeypatch) == [(16 * n, False) for n in kept_rows]
