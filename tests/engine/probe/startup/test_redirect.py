import io
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import engine
from tests.support.models import mlp, sgd, train_step
from tests.support.watching import watching

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def loaded():
    file = io.BytesIO()
    torch.save(torch.ones(2), file)
    file.seek(0)
    return torch.load(file, map_location="cuda:0")


def in_a_thread():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(2).cuda()))
    thread.start()
    thread.join()
    return made[0]


def during_backward():
    x = torch.ones(2, requires_grad=True)
    checkpoint(lambda x: x * torch.ones(2, device="cuda"), x, use_reentrant=True).sum().backward()
    return x.grad


def by_default():
    with torch.device("cuda"):
        return torch.ones(2)


REQUESTS = {
    "cuda()": lambda: torch.ones(2).cuda(0, non_blocking=True),
    "to": lambda: torch.ones(2).to("cuda:1", torch.float64),
    "to an index": lambda: torch.ones(2).to(0),
    "device=": lambda: torch.zeros(2, device=torch.device("cuda")),
    "like": lambda: torch.ones_like(torch.ones(2), device="cuda"),
    "module.cuda": lambda: nn.Linear(2, 2).cuda().weight,
    "module.to": lambda: nn.Linear(2, 2).to("cuda").weight,
    "legacy type": lambda: torch.ones(2).type(torch.cuda.FloatTensor),
    "pinned": lambda: torch.ones(2, pin_memory=True).pin_memory(),
    "generator": lambda: torch.rand(2, generator=torch.Generator("cuda"), device="cuda"),
    "map_location": loaded,
    "thread": in_a_thread,
    "backward": during_backward,
    "default device": by_default,
}


@pytest.mark.parametrize("request_cuda", REQUESTS.values(), ids=REQUESTS)
def test_requests_for_cuda_go_to_the_device(request_cuda):
    with watching(device="cpu"):
        assert request_cuda().device.type == engine.device().type == "cpu"


def test_a_mixed_precision_gpu_loop_runs_and_says_what_is_switched_off():
    with watching(device="cpu") as run:
        torch.cuda.set_device(0)
        model = mlp().cuda()
        optimizer, scaler = sgd(model), torch.amp.GradScaler("cuda")
        with torch.autocast("cuda", dtype=torch.bfloat16):
            train_step(model, optimizer)
        torch.cuda.synchronize()
        assert isinstance(torch.default_generator, torch.Generator)
    assert len(run.steps) == 1 and not scaler.is_enabled()
    assert [text.partition(":")[0] for text in run.unchecked] == [
        "CUDA GradScaler",
        "CUDA autocast",
    ]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_nothing_is_redirected_without_the_flag():
    with watching(), pytest.raises((AssertionError, RuntimeError), match="CUDA|NVIDIA"):
        torch.ones(2).cuda()


@pytest.mark.parametrize("device", ["cuda", "cuda:1", "auto", "cpu"])
def test_the_driver_is_not_started_before_the_script_uses_it(monkeypatch, device):
    started, waiting = [], []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "_queued_calls", waiting)
    for name in ("is_available", "set_device", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, lambda *args: started.append(args))
    with watching(device=device):
        assert started == []
        for call, _ in waiting:  # as torch does once it has started the driver
            call()
        assert started == [(torch.device("cuda:1"),)] * (device == "cuda:1")
