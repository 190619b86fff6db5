import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from engine.probe.compat import old_saved
from engine.records.autograd import SavedTensors
from tests.support.watching import watching

sees_under_hooks = pytest.mark.skipif(old_saved.IS_NEEDED, reason="this torch hides them")


def listing(loss_of):
    with watching() as run:
        loss_of().backward()
    (record,) = run.of(SavedTensors)
    assert record.saved_bytes == run.backwards[0].saved_bytes
    assert record.saved_bytes == sum(tensor.saved_bytes for tensor in record.tensors)
    assert run.backwards[0].saved_at_least == bool(record.blind_spots)
    return record


def rows(record):
    return [(t.module, t.op, t.shape, t.dtype, t.is_weight) for t in record.tensors]


def mlp():
    return nn.Sequential(nn.Linear(4, 16), nn.Sequential(nn.Tanh(), nn.Linear(16, 2)))


def test_tensors_are_listed_largest_first_by_module_and_op():
    model = mlp()
    assert rows(listing(lambda: model(torch.ones(10, 4)).exp().sum())) == [
        ("1.0", "tanh", [10, 16], "float32", False),
        ("0", "addmm", [10, 4], "float32", False),
        ("1.1", "addmm", [16, 2], "float32", True),
        ("", "exp", [10, 2], "float32", False),
    ]


def test_the_total_equals_what_pack_hooks_see():
    model, x, sizes = nn.TransformerEncoderLayer(8, 2, 16, 0.0), torch.ones(5, 3, 8), {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with saved_tensors_hooks(pack, lambda tensor: tensor):
        kept = model(x)
    assert listing(lambda: model(x).sum()).saved_bytes == sum(sizes.values())
    del kept


def test_frozen_weights_and_their_autocast_copies_are_weights():
    model = mlp()

    def cast():
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return model(torch.ones(10, 4)).sum()

    assert ("1.1", "addmm", [16, 2], "bfloat16", True) in rows(listing(cast))
    model[1].requires_grad_(False)
    assert rows(listing(lambda: model(torch.ones(10, 4)).sum()))[-1][-1]


@pytest.mark.parametrize("reentrant", [pytest.param(False, marks=sees_under_hooks), True])
def test_a_checkpoint_keeps_its_input_alone(reentrant):
    model, x, calls = mlp(), torch.ones(10, 4, requires_grad=True), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    record = listing(
        lambda: checkpoint(model, x * 1 if reentrant else x, use_reentrant=reentrant).sum()
    )
    assert [t.shape for t in record.tensors if t.shape] == [[10, 4]]
    assert (record.blind_spots, len(calls)) == ([], 2)


def test_a_custom_function_is_charged_for_what_it_puts_on_its_context():
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.mask = x > 0
            return x * ctx.mask

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.mask

    record = listing(lambda: Gate.apply(torch.ones(100, requires_grad=True) + 1).sum())
    assert [(t.op, t.dtype, t.saved_bytes) for t in record.tensors] == [
        ("Gate", "float32", 400),
        ("Gate", "bool", 100),
    ]


@sees_under_hooks
@pytest.mark.parametrize(
    ("pack", "unpack", "size"),
    [(torch.Tensor.half, torch.Tensor.float, 200), (torch.Tensor.tolist, torch.tensor, None)],
)
def test_under_a_scripts_own_hooks_what_they_keep_is_counted(pack, unpack, size):
    def loss():
        with saved_tensors_hooks(pack, unpack):
            return torch.ones(100, requires_grad=True).sin().sum()

    record = listing(loss)
    assert (record.saved_bytes, bool(record.blind_spots)) == (size or 0, size is None)


def test_an_in_place_op_on_a_view_makes_the_figure_a_lower_bound():
    def loss():
        h = torch.ones(4, 4, requires_grad=True).clone()
        h[0].sin_()
        return h.sum()

    assert "in-place" in listing(loss).blind_spots[0]


def test_it_is_sent_again_only_when_it_changes():
    model = mlp()
    with watching() as run:
        for size in (10, 10, 10, 20, 20):
            model(torch.ones(size, 4)).sum().backward()
    assert [record.step for record in run.of(SavedTensors)] == [0, 3]


def test_the_way_in_for_old_releases_unpacks_nothing_under_hooks(monkeypatch):
    monkeypatch.setattr(old_saved, "IS_NEEDED", True)
    x, unpacked = torch.ones(3, requires_grad=True), []
    with watching() as run:
        with saved_tensors_hooks(torch.Tensor.half, unpacked.append):
            hooked = x.sin()
        plain = x.cos()
        seen = [old_saved.read_slot(y.grad_fn, "_raw_saved_self").data for y in (hooked, plain)]
        plain.sum().backward()
    assert (seen[0] is old_saved.HIDDEN, seen[1] is x, unpacked) == (True, True, [])
    assert "hides them" in run.unchecked[0]
