"""Which steps are kept, what is written, and what a healthy step holds on to."""

import os
import shutil
import stat
import weakref

import pytest
import torch
from torch import nn

from engine.probe.capsules import held, keeper, writer
from engine.records.capsule_file import read_header
from engine.records.capsules import Capsule
from tests.support.capsules import Script
from tests.support.watching import run_plain, watching

LOOP = """
    {start}
    for step in range({steps}):
        optimizer.zero_grad()
        out = model(torch.randn(8, 4))
        ({loss}).mean().backward()
        optimizer.step()
"""
BAD_LOSS = "out.square() * (math.nan if step == 5 else 1)"
BAD_GRADIENT = "(out.abs() * (step != 5)).sqrt()"


def loop(folder, loss=BAD_LOSS, start="", steps=9):
    return Script(folder, LOOP.format(start=start, loss=loss, steps=steps))


def kept(script):
    return [(capsule.step, capsule.kind) for capsule in script.capsules]


@pytest.mark.parametrize("lagged", [False, True])
def test_only_the_first_bad_step_is_kept_and_only_its_owner_can_read_it(tmp_path, lagged):
    script = loop(tmp_path).run(lagged=lagged, seed=3)
    assert kept(script) == [(5, "full")]
    (path,) = script.folder.iterdir()
    assert (str(path), path.stat().st_size) == (script.errors[0].path, script.errors[0].size_bytes)
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (path, *path.parents[:2])]
    assert modes == [0o600, 0o700, 0o700]
    header = read_header(path)
    assert (header.step, header.device, header.seed, header.batch.size) == (5, "cpu", 3, 8)


@pytest.mark.parametrize("mode, expected", [("off", []), ("batch", [(5, "batch")])])
def test_the_option_overrides(tmp_path, mode, expected):
    script = loop(tmp_path).run(capsules=mode)
    assert kept(script) == expected and script.folder.exists() == bool(expected)


@pytest.mark.parametrize(
    "options, kind",
    [({}, "full"), ({"lagged": True}, "batch"), ({"lagged": True, "capsules": "full"}, "full")],
)
def test_a_bad_gradient_is_kept_whole_if_it_is_known_before_the_update(tmp_path, options, kind):
    script = loop(tmp_path, BAD_GRADIENT).run(**options)
    assert kept(script) == [(5, kind)]
    assert (
        script.replay().matched if kind == "full" else "--capsules full" in script.errors[0].why_not
    )


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize("step, kind", [(0, "full"), (5, "batch")])
def test_an_update_that_writes_a_nan_can_be_replayed_only_from_the_start(
    tmp_path, step, kind, lagged
):
    setting = f"optimizer.param_groups[0].update(lr=math.inf if step == {step} else 0.01)"
    script = loop(tmp_path, f"{setting} or out").run(lagged=lagged)
    assert kept(script) == [(step, kind)]
    assert script.replay().is_bad if kind == "full" else "written" in script.errors[0].why_not


SCALED = """
    scaler = torch.amp.GradScaler("cpu", 2.0**{}, growth_interval=3)
    model[1] = nn.Identity()
    for step in range(30):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(8, 4)).square().mean() * (math.nan if step in {} else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""


@pytest.mark.parametrize("lagged", [False, True])
def test_overflows_that_a_scale_absorbs_write_nothing(tmp_path, lagged):
    script = Script(tmp_path, SCALED.format(22, ())).run(lagged=lagged)
    assert len(script.original.steps) < 25 and not script.capsules and not script.folder.exists()


@pytest.mark.parametrize("lagged", [False, True])
def test_after_one_that_was_set_aside_only_a_harmful_one_is_kept(tmp_path, lagged):
    harm = "    (model(torch.randn(8, 4)).mean() * math.inf).backward(); optimizer.step()\n"
    source = SCALED.format(2, (5, 10, 15)) + "    optimizer.zero_grad()\n" + harm
    script = Script(tmp_path, source).run(lagged=lagged)
    assert kept(script) == [(5, "full"), (27, "full")]


def test_a_clip_of_scaled_gradients_is_kept_too(tmp_path):
    clip = "nn.utils.clip_grad_norm_(model.parameters(), 1.0); scaler.step"
    script = Script(tmp_path, SCALED.format(10, ()).replace("scaler.step", clip)).run()
    assert script.replay().matched and script.replayed.rules == ["scaled-clip"]


SPIKES = """
    def decode(ids): raise SystemExit("called")
    itos = list("abcdefgh")
    model = nn.Sequential(nn.Embedding(8, 1), nn.Flatten(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    for step in range(150):
        x, y = torch.randint(8, (16, 4)), torch.randn(16, 1) / 10 + 3
        if step % 20 == 19 and step > 20:
            x[9], y[9] = torch.tensor([1, 0, 3, 4]), 500
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
"""


@pytest.mark.parametrize("options", [{}, {"lagged": True}, {"await_verdicts": True}])
def test_the_first_spikes_keep_their_batch_with_the_worst_row_first(tmp_path, options):
    script = Script(tmp_path, SPIKES).run(**options)
    assert kept(script) == [(39 + 20 * n, "batch") for n in range(keeper.MAX_SPIKES)]
    row = read_header(script.capsules[0].path).batch.rows[0]
    assert (row.row, row.fields[0].pieces[0].text, row.fields[1].numbers) == (9, "bade", [500])


def test_writing_runs_none_of_the_scripts_code_and_changes_no_result(tmp_path):
    start = (
        "calls = []; note = lambda *_: calls.append(1)\n"
        "    model.register_state_dict_pre_hook(note)\n"
        "    optimizer.register_state_dict_pre_hook(note)\n"
        "    class Nosy: __getstate__ = __reduce_ex__ = __getattr__ = __eq__ = __len__ = note\n"
        "    model.extra = nosy = Nosy(); nosy.n = 1; random.seed(0)"
    )
    script = loop(tmp_path, start=start)
    script.path.write_text(script.path.read_text() + "print(calls, torch.rand(1), random.random())")
    assert kept(script.run()) == [(5, "full")]
    assert script.original.stdout == run_plain(script.path) and script.original.stdout[:2] == "[]"


FROZEN = "model[0].table = nn.Embedding(1000, 100).requires_grad_({})"


@pytest.mark.parametrize(
    "is_trained, mode, kind",
    [(False, "auto", "full"), (True, "auto", "batch"), (True, "full", "full")],
)
def test_over_the_size_frozen_weights_go_first(tmp_path, monkeypatch, is_trained, mode, kind):
    monkeypatch.setattr(writer, "MAX_BYTES", 100_000)
    script = loop(tmp_path, start=FROZEN.format(is_trained)).run(capsules=mode)
    (capsule,) = script.capsules
    assert capsule.kind == kind and (capsule.size_bytes > 100_000) == (mode == "full")
    assert script.replay().matched if kind == "full" else "--capsules full" in capsule.why_not


def test_a_disk_with_little_room_gets_nothing(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=writer.FREE_BYTES)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    script = loop(tmp_path).run()
    assert kept(script) == [(5, None)] and "MiB free" in script.errors[0].why_not
    assert not script.folder.exists()


def test_a_write_that_fails_leaves_no_file_and_the_script_runs_on(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    script = loop(tmp_path).run()
    assert kept(script) == [(5, None)] and "No space left" in script.errors[0].why_not
    assert not list(script.folder.iterdir()) and len(script.original.steps) == 9


@pytest.mark.parametrize("optimizers", [0, 1, 2])
def test_a_healthy_step_lets_go_of_its_batch(tmp_path, optimizers):
    with watching(capsule_folder=str(tmp_path)) as run:
        model = nn.Linear(4, 1)
        weights = list(model.parameters())
        steppers = [torch.optim.SGD(weights[at::optimizers], 0.01) for at in range(optimizers)]
        for _ in range(3):
            x, y = torch.randn(8, 4), torch.randn(8, 1)
            storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, y)]
            nn.functional.mse_loss(model(x), y).backward()
            for optimizer in steppers:
                optimizer.step()
            del x, y
            assert [storage() for storage in storages] == [None, None]
    assert not run.of(Capsule)


def test_accumulation_holds_no_more_than_the_budget_and_few_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(held, "MAX_HELD_BYTES", 30 * 128)
    with watching(capsule_folder=str(tmp_path)):
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for is_shared, most in ((True, held.MAX_SHARED_TENSORS), (False, 30)):
            storages = []
            for _ in range(50):
                x = torch.randn(8, 4).share_memory_() if is_shared else torch.randn(8, 4)
                storages.append(weakref.ref(x.untyped_storage()))
                model(x).mean().backward()
            del x
            assert 0 < sum(storage() is not None for storage in storages) <= most
            optimizer.step()
