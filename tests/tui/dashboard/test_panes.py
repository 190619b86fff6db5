"""The panes under the tabs, and the inspector."""

import math

from engine.records.autograd import SavedTensor, SavedTensors
from engine.records.inspection import Inspection, TensorView
from engine.records.loop import DeviceMemory
from engine.records.run import Output, Resumed
from engine.records.updates import GroupCheck, TensorDistance, Twin, UpdateChecked
from tests.support.dashboard import NAMES, FakeRun, watching


def listed(user):
    rows = user.text(user.panes.parameters).split("\n")[1:]
    return [row.strip("❯▸▾ ").split()[0] for row in rows if row.strip(" ▐")]


async def test_missing_zero_estimated_and_nan_look_different():
    run = FakeRun()
    run.train(1, grad_norms=[None, 0.0, math.nan, 3.0], estimated=[3], delta_estimated=True)
    async with watching(run) as user:
        await user.sees("head.weight", "parameter delta  ~0.25")
        cells = [user.line(name).lstrip("❯").split()[3:6] for name in NAMES]
        assert [row[0] for row in cells] == ["–", "0", "NaN", "3"]
        assert cells[1][1:] == ["0.25", "0.125"] and cells[3][1:] == ["~0.125", "~0.0625"]


async def test_the_table_sorts_filters_and_folds():
    async with watching(FakeRun(8)) as user:
        assert "▁▂▃▄▄▅▆▇" in user.line("head.weight")
        await user.press("o")
        assert listed(user) == NAMES[::-1]
        await user.press("O")
        assert listed(user) == NAMES
        await user.click_on("name")
        assert listed(user) == sorted(NAMES)
        await user.press("slash", *"y*w")
        await user.sees("/y*w: 2 of 4")
        await user.press("enter")
        assert listed(user) == ["body.0.weight", "body.1.weight"]
        await user.press("escape", "v")
        assert listed(user) == ["body", "head"]
        assert f" {round(math.hypot(107, 207, 307))} " in user.line("▸ body")
        await user.press("enter", "down", "enter")
        assert listed(user) == ["body", "body.0", "body.0.bias", "body.0.weight", "body.1", "head"]


async def test_long_names_stay_apart_on_a_narrow_screen():
    names = [
        f"base_model.model.model.layers.{layer}.{block}.lora_{half}.default.weight"
        for layer in (3, 21)
        for block in ("self_attn.q_proj", "self_attn.v_proj", "mlp.up_proj", "mlp.down_proj")
        for half in "AB"
    ]
    async with watching(FakeRun(1, names=names), (80, 24)) as user:
        await user.sees("3…q_proj.lora_A…", "3…v_proj.lora_B…")
        assert len(set(listed(user))) == len(listed(user)) >= 4
        await user.press("end")
        await user.sees("21…down_proj.lora_B…")


async def test_three_thousand_rows_scroll_to_their_end():
    async with watching(FakeRun(1, names=[f"p{i}" for i in range(3000)]), (80, 24)) as user:
        await user.press("end", "up")
        await user.sees("❯ p2998", "p2999")


async def test_the_inspector_fetches_values_at_each_pause():
    run = FakeRun(6)
    facts = {"shape": [8, 4], "dtype": "float32", "elements": 32, "histogram": [1, 9, 2]}
    views = [
        TensorView(role="weight", low=-0.75, high=0.5, zeros=17, heat=[[1.0, 0.0]], **facts),
        TensorView(role="gradient", nans=5, infs=1, heat=[[1.0, math.nan, math.inf]], **facts),
    ]
    async with watching(run, size=(80, 24)) as user:
        await user.press("down", "enter")
        await user.sees("body.0.bias", "Fetching", "gradient norm  205")
        run.feed(Inspection(request=1, param=1, views=views))
        await user.sees("histogram of gradient", "█✕✕✕✕✕✕∞")
        assert user.line("❯ gradient").split()[-3:] == ["0", "5", "1"]
        await user.press("up")
        await user.sees("histogram of weight", "█······", "-0.75")
        run.feed(Resumed())
        await user.sees("while the script is paused")
        run.train(1)
        run.halt()
        await user.sees("Fetching", "gradient norm  206")
        assert run.calls == [("inspect", 1, 0)] * 2
        await user.press("escape")
        await user.sees("❯ body.0.bias")


async def test_the_optimizer_pane_never_shows_the_unchecked_as_healthy():
    run = FakeRun(3, tracks=("a", "b", "c", "d"))
    checks = [
        GroupCheck(group=0, state="checked"),
        GroupCheck(group=0, state="mismatch", expected_norm=0.11, actual_norm=0.22),
        GroupCheck(group=0, state="unchecked", reason="not element-wise"),
    ]
    run.feed(*(UpdateChecked(step=2, track=t, groups=[c]) for t, c in enumerate(checks)))
    async with watching(run) as user:
        await user.press("2")
        await user.sees("Adam", "not element-wise")
        rows = [line.split() for line in user.text().split("\n") if "decayed" in line]
        assert [row[-1] for row in rows] == ["checked", "mismatch", "unchecked", "unchecked"]
        assert rows[1][2:6] == ["3e-3", "0.07", "0.11", "0.22"]


async def test_the_twins_pane_puts_the_parted_first():
    run = FakeRun(3)
    worst = [TensorDistance(name="head.weight", max_abs_diff=0.03, max_rel_diff=0.4, within=False)]
    run.feed(Twin(name="sweep", step=2, track_step=2, max_abs_diff=0.5, declared=False))
    for step, distance in enumerate([0.0, 1e-7, 0.03]):
        fields = {"tolerance": 1e-5, "within": step < 2, "worst": worst}
        run.feed(Twin(name="a vs b", step=step, max_abs_diff=distance, **fields))
    async with watching(run) as user:
        twins = user.panes.twins
        await user.press("3")
        await user.sees("❯ a vs b", "✕ apart", "╌╌╌", "tolerance", " log ", panel=twins)
        assert user.line("head.weight").split()[-3:] == ["0.03", "0.4", "✕"]
        await user.press("down")
        await user.sees("❯ sweep", "~0.5", "by track step", panel=twins)


async def test_the_memory_pane_adds_up_by_module_and_op():
    run = FakeRun(2)
    saved = [("head", "Mm", 3, False), ("body", "Mm", 2, True), ("body", "Gelu", 2, False)]
    tensors = [
        SavedTensor(
            module=m, op=op, shape=[6, 5], dtype="float16", saved_bytes=k << 10, is_weight=w
        )
        for m, op, k, w in saved
    ]
    run.feed(
        SavedTensors(step=0, tracks=[0], tensors=tensors, saved_bytes=7168, blind_spots=["a jit"]),
        DeviceMemory(step=1, device="cuda:0", allocated_bytes=2**20, peak_bytes=2**30),
    )
    async with watching(run) as user:
        await user.press("4")
        await user.sees("at least 7 KiB", "activations 5 KiB", "weights 2 KiB", "a jit")
        await user.sees("allocated 1 MiB", "peak 1 GiB", "6×5", "float16")
        largest = [word for word in user.line("body").split() if "━" not in word]
        assert largest == ["body", "2", "KiB", "2", "KiB", "Mm", "3", "KiB", "2", "KiB"]


async def test_output_follows_its_end_until_scrolled_and_a_progress_bar_is_one_line():
    run = FakeRun(100)
    async with watching(run) as user:
        await user.press("6", "home")
        run.feed(Output(text="\r 10%|#\r 50%|#####", step=99))
        run.train(1)
        await user.sees("step 100", "printed in step 0 ")
        await user.press("end")
        await user.sees("50%|#####")
        assert "10%" not in user.text()
