"""The checksums of batches: what they see, and what they must not keep or give away."""

import gc
import weakref

import torch
from torch import nn
from torch.nn import functional as F

from engine.probe.checks.setup.checksums import ChecksumCheck
from engine.records.batches import CHECKSUM_STEPS, BatchChecksums, Role
from tests.support.watching import watching


class Anything(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x, *others, **named):
        return self.weight.sum()


def checksums(*steps):
    with watching(checks=[ChecksumCheck]) as run:
        model = Anything()
        for step in steps:
            step(model).backward()
    return run.of(BatchChecksums)


def test_odd_inputs_are_read_or_marked_as_unread():
    freed = torch.ones(64)[8:]
    freed.untyped_storage().resize_(0)
    nested = torch.nested.nested_tensor([torch.ones(90), torch.ones(2)], layout=torch.jagged)
    unread = [freed, nested, torch.empty(99, device="meta"), torch.eye(9).to_sparse(), object()]
    read = [torch.ones(9, 9).T, torch.ones(40_000, dtype=torch.bool), torch.ones(1).expand(10**7)]
    read += [torch.ones(200, 200, dtype=torch.bfloat16).T, {"mask": torch.ones(3)}]
    for value, is_unread in [(each, True) for each in unread] + [(each, False) for each in read]:
        (record,) = checksums(lambda model, value=value: model(torch.ones(32), value, None, "a"))
        assert [each.role == Role.UNREAD for each in record.tensors] == [False, is_unread]


def test_a_small_tensor_cannot_be_looked_up_by_its_checksum():
    assert checksums(lambda model: model(torch.tensor([7, 1]))) == []
    steps = [lambda m, n=n: m(torch.full([32], n), labels=torch.tensor([7])) for n in range(4)]
    (record,) = checksums(*steps)
    sums = record.tensors[1].sums
    assert len({sums[at : at + 2] for at in range(0, 8, 2)}) == 4  # of one and the same label


def test_transforms_are_passed_over_and_a_loss_of_the_scripts_own_has_labels():
    class Loss(nn.Module):
        def forward(self, output, truth):
            return (output - truth).sum()

    (record,) = checksums(lambda model: Loss()(model(nn.Tanh()(torch.ones(32))), torch.ones(4)))
    assert [(each.role, each.name) for each in record.tensors] == [
        (Role.INPUT, "x"),
        (Role.LABELS, "target"),
    ]


def test_it_gives_up_on_steps_of_many_calls():
    episodes = [lambda model: sum(model(torch.ones(32)) for _ in range(20))] * 3 * CHECKSUM_STEPS
    assert [record.step for record in checksums(*episodes)] == [0, CHECKSUM_STEPS]


def test_no_tensor_is_kept():
    with watching(checks=[ChecksumCheck]):
        x, y = torch.ones(32, 1), torch.ones(32, 1)
        F.mse_loss(nn.Linear(1, 1)(x), y)
        references = [weakref.ref(tensor.untyped_storage()) for tensor in (x, y)]
        del x, y
        gc.collect()
        assert [reference() for reference in references] == [None, None]
