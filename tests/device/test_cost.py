"""What watching adds to a step on an accelerator, and what it leaves there."""

import contextlib
import gc

import pytest
import torch
from torch import nn

from engine.probe.checks.non_finite.check import NonFiniteCheck
from tests.support import simdevice
from tests.support.watching import watching

WARM_UP_STEPS, STEPS = 6, 16


def stepped(model, inputs, microbatches=1, scaler=None, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, **options)

    def step():
        optimizer.zero_grad()
        for _ in range(microbatches):
            loss = model(inputs).square().mean()
            (scaler.scale(loss) if scaler else loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer) if scaler else optimizer.step()
        scaler and scaler.update()

    return step, microbatches


def encoder(depth=3):
    layers = (nn.TransformerEncoderLayer(16, 2, 32, 0.0) for _ in range(depth))
    return nn.Sequential(*layers), torch.randn(4, 2, 16)


def many_small_tensors():
    return stepped(*encoder(depth=16))


def large_tensors():
    return stepped(nn.Sequential(*(nn.Linear(600, 600) for _ in range(4))), torch.randn(2, 600))


def channels_last():
    layers = [m for _ in range(12) for m in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))]
    return stepped(
        nn.Sequential(*layers).to(memory_format=torch.channels_last), torch.randn(2, 8, 2, 2)
    )


def accumulated():
    return stepped(*encoder(), microbatches=3)


def scaled_and_fused():
    return stepped(*encoder(), scaler=torch.amp.GradScaler("sim", init_scale=4.0), fused=True)


def inside_backward():
    model, inputs = encoder()
    optimizers = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
    return lambda: model(inputs).square().mean().backward(), 1


def counts_a_step(job, context):
    torch.manual_seed(0)
    with context:
        step, backwards = job()
        for _ in range(WARM_UP_STEPS):
            step()
        with simdevice.counting() as seen:
            for _ in range(STEPS):
                step()
    kinds = ("launch", "copy", "sync", "sync event")
    counts = {k: sum(n for what, n in seen.items() if what.startswith(k)) / STEPS for k in kinds}
    return counts, backwards


@pytest.mark.parametrize(
    "job",
    [
        many_small_tensors,
        large_tensors,
        channels_last,
        accumulated,
        scaled_and_fused,
        inside_backward,
    ],
)
def test_a_healthy_step_drains_nothing_and_adds_few_launches(job):
    plain, backwards = counts_a_step(job, contextlib.nullcontext())
    watched, _ = counts_a_step(job, watching())
    added = {kind: watched[kind] - plain[kind] for kind in plain}
    assert added["sync"] == added["sync event"] == backwards
    assert added["launch"] + added["copy"] <= 35 * backwards + 0.15 * plain["launch"]


def test_the_numbers_are_those_of_the_cpu():
    def train():
        torch.manual_seed(0)
        with watching() as run:
            step, _ = accumulated()
            for _ in range(4):
                step()
        return [n for s in run.steps for n in (s.step, s.loss, s.grad_norm, s.weight_norm)]

    with torch.device("cpu"):
        expected = train()
    assert len(expected) == 16 and train() == pytest.approx(expected, rel=1e-3)


def test_a_deleted_model_leaves_next_to_nothing():
    def train():
        step, _ = large_tensors()
        for _ in range(WARM_UP_STEPS):
            step()

    gc.collect()
    before = simdevice.allocated_bytes()
    with watching():
        train()
        gc.collect()
        assert simdevice.allocated_bytes() - before < 50_000


def test_nothing_waits_inside_a_graph_capture():
    with watching() as run:
        scaler = torch.amp.GradScaler("sim", init_scale=4.0)
        options = {"scaler": scaler, "fused": True, "capturable": True}
        step, _ = stepped(nn.Linear(8, 1), torch.randn(4, 8), **options)
        step()
        with simdevice.counting() as seen, simdevice.capturing():
            step()
        step()
    assert not [what for what in seen if what.startswith("sync")]
    assert len(run.steps) == 2 and "captured" in run.unchecked[0]


@pytest.mark.parametrize("captures_backward", [True, False])
def test_a_run_whose_every_update_is_captured_says_so_and_is_no_fault(captures_backward):
    with watching() as run:
        model = nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with simdevice.capturing() if captures_backward else contextlib.nullcontext():
            model(torch.randn(4, 8)).square().mean().backward()
        with simdevice.capturing():
            optimizer.step()
    assert run.findings == [] and "captured" in run.unchecked[0]


def one_flat_weight():
    """As FSDP and DeepSpeed have."""
    weight = nn.Parameter(torch.ones(1 << 20, dtype=torch.bfloat16))
    return weight, lambda: weight[:8].square().mean()


def one_complex_weight():
    weight = nn.Parameter(torch.ones(1 << 20, dtype=torch.complex64))
    return weight, lambda: weight[:8].abs().mean()


def an_expanded_gradient():
    """That of a sum is one number in memory, whatever its shape."""
    weight = nn.Parameter(torch.ones(1 << 10))
    return weight, lambda: weight.outer(weight).exp_().sum()


@pytest.mark.parametrize("job", [one_flat_weight, one_complex_weight, an_expanded_gradient])
def test_a_norm_makes_no_copy_of_a_large_tensor(job, monkeypatch):
    def train():
        gc.collect()
        before = simdevice.allocated_bytes()
        simdevice.take_peak_bytes()
        weight, loss_of = job()
        optimizer = torch.optim.SGD([weight], 1e-6)
        for _ in range(3):
            optimizer.zero_grad()
            loss_of().backward()
            optimizer.step()
        return simdevice.take_peak_bytes() - before, weight.grad.cpu().cdouble().norm().item()

    monkeypatch.setattr("engine.probe.tensors.norms.COPIED_ELEMENTS", 1 << 14)
    monkeypatch.setattr("engine.probe.training.backwards.MAX_HELD_BYTES", 0)
    plain_bytes, norm = train()
    with watching(checks=[NonFiniteCheck]) as run:
        watched_bytes, _ = train()
    assert watched_bytes - plain_bytes < 1 << 20
    assert run.steps[-1].grad_norm == pytest.approx(norm)
