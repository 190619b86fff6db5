import pytest
import torch

from engine.probe.tensors import readback as module
from engine.probe.tensors.readback import Readback


@pytest.fixture
def readback():
    readback = Readback(on_error=pytest.fail)
    readback.lags_on_host = True
    return readback


def ask(readback, number, seen, dtype=torch.float32):
    readback.later([torch.tensor(number, dtype=dtype)], lambda got: seen.append(got[0].item()))


def during_a_copy(monkeypatch, action, copy=0):
    """Calls it as that copy begins, which is when another thread's hook may get its turn."""
    transfer, copies = module.Transfer, iter(range(100))

    def interrupted(*args, **kwargs):
        if next(copies) == copy:
            action()
        return transfer(*args, **kwargs)

    monkeypatch.setattr(module, "Transfer", interrupted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["alike", "another kind"])
def test_a_value_asked_for_during_a_send_leaves_with_the_next(readback, monkeypatch, dtype):
    seen = []
    during_a_copy(monkeypatch, lambda: ask(readback, 2, seen, dtype))
    ask(readback, 1, seen)
    readback.send()
    readback.collect()
    assert seen == [1]
    readback.drain()
    assert seen == [1, 2]


def test_a_send_that_runs_out_of_memory_loses_nothing(readback, monkeypatch):
    def fail():
        raise MemoryError

    seen = []
    during_a_copy(monkeypatch, fail, copy=1)
    ask(readback, 1, seen)
    ask(readback, 2, seen, torch.float64)
    with pytest.raises(MemoryError):
        readback.send()
    readback.drain()
    assert seen == [1, 2]
