"""The screen as a whole: sizes, themes, the palette, help, and text from the script."""

import asyncio
import math
import random
from dataclasses import replace
from pathlib import Path

import pytest
from textual import events

from engine.records.autograd import SavedTensor, SavedTensors
from engine.records.inspection import Inspection
from engine.records.loop import Logged
from engine.records.run import Output, Resumed, Source, Unchecked
from engine.records.updates import TensorDistance, Twin
from tests.support.dashboard import FILE, FakeRestarter, FakeRun, watching
from tests.support.sample_records import SETUP, SPIKE
from tui.dashboard import keys
from tui.dashboard.spans import chopped, fit, width_of, wrap

ODD = "h[cls][/bold]\x1b[2J\x1b]0;x\x07\x08界"
TURNS = 150
SHOWN = "h[cls][/bold]"


def odd_run():
    run = FakeRun(4, names=[ODD, "b"], tracks=(ODD, "other"))
    worst = [TensorDistance(name=ODD, max_abs_diff=1, max_rel_diff=1)]
    saved = SavedTensor(module=ODD, op=ODD, shape=[], dtype=ODD, saved_bytes=1, is_weight=False)
    run.feed(
        Output(text=ODD + "\n", step=3),
        Source(file=FILE, text=f"x = '{ODD}'\n" * 70),
        Unchecked(key="k", text=ODD),
        Logged(step=1, values={ODD: 1.0}),
        Twin(name=ODD, step=1, max_abs_diff=1, worst=worst),
        SavedTensors(step=0, tracks=[0], tensors=[saved], saved_bytes=1),
        Inspection(request=1, param=0, error=ODD),
    )
    run.feed(replace(SETUP, model=ODD), replace(SPIKE, step=1, layer=ODD))
    run.find(2, message=ODD, evidence=[ODD], remedy=ODD, params=[0])
    return run


def styles(user):
    strips = user.app.screen._compositor.render_strips()
    return [segment.style for strip in strips for segment in strip if segment.style]


async def test_text_from_the_script_stays_text_everywhere():
    async with watching(odd_run()) as user:
        for key in ["1", "2", "3", "4", "5", "6", "S", "1", "enter"]:
            await user.press(key)
            await user.sees(SHOWN, panel=user.panes.front)
            assert user.text().replace("\n", "").isprintable()
        await user.press("escape", "ctrl+p", *"[/b")
        await user.sees(f"Chart: {SHOWN}", f"Track: {SHOWN}")
        assert user.text().replace("\n", "").isprintable()


async def test_every_pane_survives_any_size_and_the_header_keeps_state_and_step():
    async with watching(odd_run()) as user:
        for size in [(40, 12), (7, 5), (200, 60), (80, 24)]:
            await user.pilot.resize_terminal(*size)
            for pane in (*user.panes.tabs, user.panes.help, user.panes.setup, user.panes.inspector):
                pane.draw(size[0], max(size[1] // 4, 1))
            if size[0] >= 40:
                await user.sees("paused", "step 3", "1 error", "quit", panel=None)
            charts = sum(panel.display for panel in user.panes.charts.panels)
            assert charts == (6 if size[0] == 200 else 4)


async def test_the_palette_runs_commands():
    async with watching(FakeRun(3)) as user:
        await user.press("ctrl+p", *"learn")
        await user.until(
            lambda: "Chart: learning rate" in user.text() and "Quit" not in user.text()
        )
        await user.press("enter")
        await user.sees("learning rate  3e-3")
        assert "gradient norm" not in user.text()


async def test_the_theme_switches_between_dark_and_light(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.delenv("COLORFGBG", raising=False)

    def light_share(user):
        grounds = [sum(s.bgcolor.get_truecolor()) > 384 for s in styles(user) if s.bgcolor]
        return sum(grounds) / len(grounds)

    async with watching(FakeRun(3)) as user:
        assert light_share(user) < 0.05
        await user.press("d")
        await user.until(lambda: light_share(user) > 0.95)


async def test_no_color_leaves_none_and_bad_rows_are_still_marked(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    run = FakeRun(3)
    run.find(2, params=[3])
    async with watching(run) as user:
        await user.press("d", "g")
        await user.sees("go to step")
        colours = {colour for style in styles(user) for colour in (style.color, style.bgcolor)}
        assert all(colour is None or colour.is_default for colour in colours)
        assert "✕ non-finite" in user.line("head.weight")


async def test_the_header_says_when_the_weights_are_not_on_the_device_asked_for():
    async with watching(FakeRun(1, device="cuda"), size=(80, 24)) as user:
        await user.sees("You asked for cuda, but the weights are on cpu.")
    async with watching(FakeRun(1, device="cpu")) as user:
        await user.sees("cpu", panel=user.panes.header)
        assert "You asked" not in user.text()


async def test_help_and_the_manual_list_every_key():
    manual = (Path(__file__).parents[3] / "docs/dashboard.md").read_text()
    async with watching(FakeRun(1)) as user:
        await user.press("question_mark")
        await user.sees(*(command.text for command in keys.COMMANDS if command.shown), "estimate")
    shown = {key for command in keys.COMMANDS for key in command.shown.split()}
    assert {key for key in shown if f"`{key}`" not in manual} == {"^c", "1-9"}


def test_wide_characters_never_push_a_line_out_of_its_cells():
    for width in range(2, 12):
        line = [("界a界界 b\tc", ""), ("界" * 5, "bold")]
        assert width_of(fit(line, width)) == width
        rows = chopped(line, width)
        assert all(width_of(row) <= width for row in rows + wrap("界" * 9 + " a b", width))
        assert sum(map(width_of, rows)) == width_of(line)


@pytest.mark.parametrize("seed", range(2))
async def test_no_order_of_keys_news_and_sizes_breaks_it(seed):
    rng = random.Random(seed)
    run = odd_run() if seed % 2 else FakeRun(ranks=2, tracks=("a", "b"))
    run.loss = lambda step: rng.choice([1.0, 0.0, -3.0, 1e300, math.nan, math.inf])
    names = [c.keys.split(",")[0] for c in keys.COMMANDS if c.keys != "q"]
    names += ["up", "down", "enter", "home", "end", "pagedown", "escape", "escape"]
    news = [
        lambda: run.train(rng.choice([1, 30])),
        lambda: run.train(1) or run.halt(rng.choice(["step", "backward", "script"])),
        lambda: run.feed(Resumed()),
        lambda: run.feed(replace(rng.choice([SETUP, SPIKE]), step=rng.randrange(40))),
        lambda: run.find(
            rng.randrange(40),
            id=rng.randrange(3),
            rank=rng.randrange(2),
            params=[rng.randrange(6)],
            line=rng.choice([None, 1, 500]),
            withdrawn=rng.random() < 0.3,
        ),
    ]
    async with watching(run, restarter=FakeRestarter()) as user:
        for turn in range(TURNS):
            if turn % 4 == 0:
                rng.choice(news)()
                user.app.session.advance()
            if turn % 50 == 49:
                await user.pilot.resize_terminal(rng.randrange(5, 170), rng.randrange(4, 50))
            user.app.post_message(events.Key(rng.choice(names), None))
            await asyncio.sleep(0.001)
        await user.pilot.resize_terminal(80, 24)
        await user.press("escape")
        await user.sees(f"step {run.step}", "q quit")
        assert user.app.failure is None
