"""Loss scales of the script's own, and the weights on a loss that look like them."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from engine.probe.training.check import Check
from engine.records.loop import SkippedStep
from tests.support.watching import watching

pytestmark = pytest.mark.parametrize("lagged", [False, True])

APPLY = {
    "number": lambda loss, scale: (loss * scale).backward(),
    "tensor": lambda loss, scale: (torch.tensor([float(scale)]) * loss).backward(),
    "gradient": lambda loss, scale: loss.backward(torch.tensor(float(scale))),
    "among others": lambda loss, scale: (2 * loss * scale / 2).backward(),
    "divisor": lambda loss, scale: (loss / (1 / scale)).backward(),
    "two roots": lambda loss, scale: torch.autograd.backward([loss / 2 * scale for _ in "ab"]),
    "each term": lambda loss, scale: (0.25 * loss * scale + scale * (0.75 * loss)).backward(),
}


def train(
    scale,
    *,
    apply="number",
    precision="autocast",
    unscales=True,
    skips=True,
    floor=0.0,
    growth=1,
    clip=None,
    clips_first=False,
    microbatches=1,
    fault=None,
    steps=24,
):
    """Returns the true loss and gradient norm of each step that was not skipped."""
    torch.manual_seed(0)
    dtype = torch.float16 if precision == "half" else torch.float32
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2 if unscales else 1e-2 / scale)
    truth = SimpleNamespace(losses=[], norms=[], scales=[], skipped=[], backwards=[])
    for step in range(steps):
        optimizer.zero_grad()
        for _ in range(microbatches):
            x = torch.randn(16, 8, dtype=dtype)
            with torch.autocast("cpu", torch.float16, enabled=precision == "autocast"):
                output = model(x)
                loss = nn.functional.mse_loss(output, 3 * x[:, :1]) / microbatches
            loss = fault(loss, output, step) if fault else loss
            truth.backwards.append(loss.item())
            APPLY.get(apply, apply)(loss, scale)
        grads = [p.grad for p in model.parameters()]
        if skips and not all(grad.isfinite().all() for grad in grads):
            truth.skipped.append(scale)
            scale = max(scale / 2, floor)
            continue
        if clips_first:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for grad in grads if unscales else ():
            grad /= scale
        truth.norms.append(math.hypot(*(grad.float().norm() for grad in grads)))
        if clip and not clips_first:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        truth.losses.append(sum(truth.backwards[-microbatches:]))
        truth.scales.append(scale)
        scale *= growth
    return truth


def root_of_zero(at, dtype=torch.float32):
    def fault(loss, output, step):
        return loss + (output.to(dtype).sum() * 0).sqrt() if step in at else loss

    return fault


@pytest.mark.parametrize(
    ("scale", "options"),
    [
        *((2.0**18, {"apply": apply}) for apply in APPLY),
        (2**18, {"clip": 0.1}),
        (2.0**18, {"microbatches": 3}),
        (2.0**18, {"precision": "half"}),
        (50_000.0, {}),
    ],
)
def test_a_dynamic_scale_is_divided_out_and_its_overflows_are_no_fault(lagged, scale, options):
    with watching(lagged=lagged) as run:
        truth = train(scale, **options)
    assert run.findings == [] and truth.skipped and truth.losses
    assert [step.loss for step in run.steps] == pytest.approx(truth.losses, rel=2e-3)
    assert [step.loss_scale for step in run.steps] == truth.scales
    assert [skip.loss_scale for skip in run.of(SkippedStep)] == truth.skipped
    assert run.backwards[-1].grad_norm == pytest.approx(truth.norms[-1], rel=2e-3)


def test_a_scale_that_grows_from_one(lagged):
    with watching(lagged=lagged) as run:
        truth = train(1.0, growth=4)
    assert run.findings == [] and truth.skipped
    assert [step.loss for step in run.steps] == pytest.approx(truth.losses)


@pytest.mark.parametrize("scale", [1024.0, 2.0**18])
def test_one_factor_for_the_scale_and_the_mean_of_microbatches(lagged, scale):
    with watching(lagged=lagged) as run:
        truth = train(scale, microbatches=4, apply=lambda loss, s: (4 * loss * (s / 4)).backward())
    assert [step.loss for step in run.steps] == pytest.approx(truth.losses)
    assert [step.loss_scale for step in run.steps] == truth.scales


@pytest.mark.parametrize("precision", ["float", "autocast"])
@pytest.mark.parametrize(("scale", "clip"), [(8, None), (100.0, 50.0), (1024.0, 0.1)])
def test_a_static_scale_is_divided_out_from_the_first_backward(lagged, precision, scale, clip):
    with watching(lagged=lagged) as run:
        truth = train(scale, precision=precision, clip=clip, skips=False, microbatches=2)
    assert run.findings == []
    assert [b.loss for b in run.backwards] == pytest.approx(truth.backwards, rel=1e-5)
    assert [step.loss for step in run.steps] == pytest.approx(truth.losses, rel=1e-5)
    assert {record.loss_scale for record in (*run.backwards, *run.steps)} == {scale}


@pytest.mark.parametrize("precision", ["float", "autocast"])
@pytest.mark.parametrize(("weight", "clip"), [(0.5, None), (100, 1.0), (1024, None), (1024, 100.0)])
def test_a_weight_on_the_loss_is_no_scale(lagged, precision, weight, clip):
    with watching(lagged=lagged) as run:
        truth = train(weight, precision=precision, unscales=False, clip=clip)
    assert run.findings == []
    weighted = [weight * loss for loss in truth.losses]
    for records in (run.backwards, run.steps):
        assert [record.loss for record in records] == pytest.approx(weighted, rel=1e-5)
        assert {record.loss_scale for record in records} == {None}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("step", [0, 5])
@pytest.mark.parametrize(("factor", "unscales"), [(100, False), (1024, True)])
def test_no_factor_hides_the_origin_of_a_bad_gradient(lagged, dtype, step, factor, unscales):
    with watching(lagged=lagged) as run:
        train(factor, unscales=unscales, skips=False, fault=root_of_zero([step], dtype), steps=8)
    (finding,) = run.findings
    assert (finding.rule, finding.severity, finding.step) == ("non-finite", "error", step)
    assert finding.op == "SqrtBackward0"


def test_a_nan_loss_is_found_under_a_scale(lagged):
    def fault(loss, output, step):
        return loss + (output.float().abs().sum() * -1).log() if step == 12 else loss

    with watching(lagged=lagged) as run:
        train(2.0**18, fault=fault)
    assert [(f.rule, f.phase, f.op) for f in run.findings] == [("non-finite", "forward", "log")]


def test_a_singular_slope_is_no_overflow_though_its_step_is_skipped(lagged):
    with watching(lagged=lagged) as run:
        train(2.0**18, fault=root_of_zero([12]))
    assert [(f.rule, f.op) for f in run.findings] == [("non-finite", "SqrtBackward0")]


def test_an_overflow_that_reaches_the_optimizer_is_an_error(lagged):
    with watching(lagged=lagged) as run:
        train(2.0**18, skips=False, steps=4)
    assert [(f.rule, f.severity, f.step) for f in run.findings] == [("non-finite", "error", 0)]


@pytest.mark.parametrize(("floor", "fate"), [(0.0, "collapsed"), (1.0, "to 1,"), (1024, "stayed")])
def test_a_scale_that_never_recovers_is_reported(lagged, floor, fate):
    with watching(lagged=lagged) as run:
        train(1024, floor=floor, fault=root_of_zero(range(3, 99), torch.float16), steps=30)
    (finding,) = run.findings
    assert (finding.rule, finding.step, finding.op) == ("non-finite", 3, "SqrtBackward0")
    assert fate in finding.message


@pytest.mark.parametrize("skips", [True, False])
def test_an_optimizer_that_handles_the_scale_itself(lagged, skips):
    class Scaled(torch.optim.AdamW):
        scale = 2.0**18

        def step(self):
            grads = [p.grad.div_(self.scale) for p in self.param_groups[0]["params"]]
            self.norm = math.hypot(*(grad.norm() for grad in grads))
            if skips and not math.isfinite(self.norm):
                self.scale /= 2
            else:
                super().step()

    torch.manual_seed(0)
    model = nn.Linear(8, 1)
    with watching(lagged=lagged) as run:
        optimizer = Scaled(model.parameters())
        for _ in range(16):
            x = torch.randn(16, 8)
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.mse_loss(model(x), 3 * x[:, :1])
            optimizer.zero_grad()
            (loss * optimizer.scale).backward()
            optimizer.step()
    assert [(f.rule, f.step) for f in run.findings] == ([] if skips else [("non-finite", 0)])
    if skips:
        last = run.steps[-1]
        assert (last.loss, last.grad_norm) == pytest.approx((loss.item(), optimizer.norm))


def test_clipping_before_unscaling_by_hand(lagged):
    with watching(lagged=lagged) as run:
        train(1024, clip=1.0, clips_first=True, steps=4)
    assert run.rules == ["scaled-clip"]


@pytest.mark.parametrize("unscales_first", [True, False])
def test_sharded_grad_scaler(lagged, unscales_first):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with watching(lagged=lagged) as run:
            from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

            torch.manual_seed(0)
            model, scaler = nn.Linear(8, 1), ShardedGradScaler("cpu", init_scale=2.0**18)
            optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
            for _ in range(16):
                x = torch.randn(16, 8)
                with torch.autocast("cpu", torch.float16):
                    loss = nn.functional.mse_loss(model(x), 3 * x[:, :1])
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                if unscales_first:
                    scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
    finally:
        dist.destroy_process_group()
    assert run.rules == ([] if unscales_first else ["scaled-clip"])
    assert run.steps[-1].loss == pytest.approx(loss.item())
    assert 0 < len(run.of(SkippedStep)) == 16 - len(run.steps)


@pytest.mark.parametrize("unscales", [True, False], ids=["unscaled", "still scaled"])
def test_two_models_with_their_own_scalers_whose_backwards_interleave(lagged, unscales):
    scales = [2.0**8, 2.0**14]
    with watching(lagged=lagged) as run:
        models = nn.Linear(4, 1), nn.Linear(4, 1)
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in models]
        scalers = [torch.amp.GradScaler("cpu", init_scale=scale) for scale in scales]
        parts = list(zip(models, optimizers, scalers, strict=True))
        for _ in range(4):
            for model, optimizer, scaler in parts:
                optimizer.zero_grad()
                scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
                if unscales or model is models[1]:
                    scaler.unscale_(optimizer)
            for model, optimizer, scaler in parts:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                scaler.step(optimizer)
                scaler.update()
    assert [step.loss_scale for step in run.steps] == 4 * scales
    assert run.rules == ([] if unscales else ["scaled-clip"])
    assert all("scaled by 256," in finding.message for finding in run.findings)


def test_a_skip_comes_with_its_own_optimizers_scale(lagged):
    scales = []

    class Skips(Check):
        name = "skips"

        def step_skipped(self, track, scale):
            scales.append(scale)

    with watching(lagged=lagged, checks=[Skips]):
        scaled, plain = nn.Linear(4, 1), nn.Linear(4, 1)
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (scaled, plain)]
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
        scaler.scale(scaled(torch.full((8, 4), 100.0)).mean()).backward()
        plain(torch.randn(8, 4)).mean().backward()
        scaler.step(optimizers[0])
        optimizers[1].step()
    assert scales == [2.0**127]
