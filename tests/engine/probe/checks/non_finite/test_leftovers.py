"""A bad gradient that no `zero_grad` clears, and the accumulations that look like one."""

import pytest

from engine.records.capsules import Capsule
from tests.support.loops import Script, each_lag

LOOP = """
{start}
scale = 1024.0
scaler = torch.amp.GradScaler("cpu", scale)
for step in range({steps}):
    for at in range({microbatches}):
        x, y = batch()
        with torch.autocast("cpu", torch.float16):
            out = model(x)
        loss = F.mse_loss(out.float(), y * (1e9 if (step, at) == ({bad}, 0) else 1)) / 200
        {backward}.backward()  # origin
    {update}
    if not FAULTY:
        optimizer.zero_grad()
"""
BY_SCALER = """scaler.step(optimizer); scaler.update()
    if scaler.get_scale() >= scale: optimizer.zero_grad()
    scale = scaler.get_scale()"""
IF_FINITE = """if all(p.grad.isfinite().all() for p in model.parameters()):
        for p in model.parameters(): p.grad.div_({})
        optimizer.step(); optimizer.zero_grad()
    else: scale /= 2"""
FUSED = "optimizer = torch.optim.Adam(model.parameters(), fused=True)"
SCALES = {
    "GradScaler": ("", "scaler.scale(loss)", BY_SCALER),
    "fused": (FUSED, "scaler.scale(loss)", BY_SCALER),
    "by hand": ("", "(loss * scale)", IF_FINITE.format("scale")),
}


def loop(folder, start, backward, update, steps, microbatches=1, bad=3):
    parts = {"start": start, "backward": backward, "update": update, "bad": bad}
    return Script(folder, LOOP.format(steps=steps, microbatches=microbatches, **parts))


@each_lag
@pytest.mark.parametrize("microbatches, bad", [(1, 3), (2, 0)])
@pytest.mark.parametrize("kind", SCALES)
def test_an_overflow_that_is_never_cleared(tmp_path, kind, microbatches, bad, lagged):
    script = loop(tmp_path, *SCALES[kind], 30, microbatches, bad)
    finding = script.only_finding(lagged=lagged)
    assert (finding.rule, finding.severity) == ("non-finite", "error")
    assert (finding.step, finding.line) == (bad, script.origin)
    assert "zero_grad()" in finding.remedy


def test_no_capsule_is_kept_that_a_replay_would_find_healthy(tmp_path):
    script = loop(tmp_path, *SCALES["GradScaler"], 30)
    assert script.run(capsule_folder=str(tmp_path / "capsules")).of(Capsule) == []


@each_lag
def test_with_no_loss_scale_the_skipped_batch_is_a_finding_of_its_own(tmp_path, lagged):
    script = loop(tmp_path, "", "loss", IF_FINITE.format(1), 75)
    assert [f.severity for f in script.run("--fixed", lagged=lagged).findings] == ["warning"]
    skipped, left = script.run(lagged=lagged).findings
    assert (skipped.severity, left.severity, left.step) == ("warning", "error", 3)
    assert "zero_grad()" in left.remedy


@pytest.mark.parametrize("bad", [0, 1])
def test_a_long_accumulation_adds_to_an_early_overflow(tmp_path, bad):
    script = loop(tmp_path, *SCALES["GradScaler"], 3, microbatches=80, bad=bad)
    run = script.run("--fixed")
    assert len(run.steps) == 2 and run.findings == []


def test_an_attack_after_a_last_step_that_overflowed(tmp_path):
    """Its backwards add to the weights' gradients too, which nobody reads."""
    body = """
        scaler = torch.amp.GradScaler("cpu", 1024.0)
        for step in range(4):
            x, y = batch()
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                out = model(x)
            scaler.scale(F.mse_loss(out.float(), y * (1e9 if step == 3 else 1))).backward()
            scaler.step(optimizer)
            scaler.update()
        for _ in range(70):
            F.mse_loss(model(x.requires_grad_()), y).backward()
    """
    assert Script(tmp_path, body).run().findings == []


@each_lag
def test_a_bad_loss_in_the_middle_of_every_step_is_not_left_over(tmp_path, lagged):
    body = """
        scaler = torch.amp.GradScaler("cpu")
        for step in range(14):
            optimizer.zero_grad()
            for at in range(3):
                x, y = batch(step > 1 and at == 1)
                scaler.scale(F.mse_loss(model(x), y.log())).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    (finding,) = Script(tmp_path, body).run(lagged=lagged).findings
    assert "zero_grad" not in finding.remedy
