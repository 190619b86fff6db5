"""The Layers pane, in front of made-up records."""

import pytest

from engine.records.layers import Layers
from engine.records.spikes import Spike
from tests.support.dashboard import FakeRun, watching

NAMES = ["stem", "body.0.fc", "body.0.fc.relu()", "body.0", "body.1.attn", "head"]


def layers(step, names=NAMES):
    count = len(names)
    return Layers(
        step=step,
        names=names,
        rms=[step + at + 1.0 for at in range(count)],
        abs_max=[100.0 * (at + 1) for at in range(count)],
        zero_share=[0.9999 if "relu" in name else 0.0 for name in names],
        saturated_share=[0.25 if name == "head" else None for name in names],
        grad_rms=[None, *[2e-3] * (count - 1)],
    )


def run_with_layers():
    run = FakeRun(40)
    run.feed(layers(0, NAMES[1:]), layers(10), layers(20), layers(30))
    return run


def shown(user):
    return [row.name for row in user.panes.tab.rows]


@pytest.mark.parametrize("live", [True, False])
async def test_values_and_history_follow_the_cursor(live):
    async with watching(run_with_layers(), (80, 24), live) as user:
        await user.press("8")
        await user.sees("body.0.fc.relu()", "as of step 30")
        assert " ".join(user.line("relu()").split()) == "body.0.fc.relu() 33 300 >99% – 2e-3 ▁▃▅▇"
        assert user.line("head").split()[:5] == ["head", "36", "600", "0%", "25%"]
        await user.answer("g", "15")
        await user.sees("as of step 10")
        assert user.line("relu()").split()[1::5] == ["13", "▁▇"]


async def test_it_sorts_filters_and_folds():
    async with watching(run_with_layers()) as user:
        await user.press("8", "o")
        await user.sees("rms↓")
        assert shown(user) == NAMES[::-1]
        await user.answer("slash", "body")
        await user.sees("4 of 6")
        await user.press("v")
        await user.sees("▸ body")
        assert user.line("▸ body").split()[3:6] == ["35", "500", ">99%"]
        await user.press("enter")
        await user.sees("▸ body.0")
        assert shown(user) == ["body.", "body.1.", "body.0."]
        assert user.panes.parameters.pattern == ""


async def test_a_spike_marks_its_layer_at_its_own_step_and_scrolls_to_it():
    run = FakeRun(40)
    run.feed(layers(0, [*(f"body.{n}" for n in range(3000)), "last.attn"]))
    origin = {"layer": "last.attn.out_proj", "layer_times": 12.3}
    run.feed(Spike(step=25, of="loss", value=9.0, usual=1.0, **origin))
    async with watching(run, (80, 24), live=False) as user:
        await user.press("f")
        await user.sees("▲ first to jump ×12", panel=user.panes.tab)
        assert "last.attn" in user.line("▲ first to jump ×12")
        await user.press("right")
        await user.stops_seeing("first to jump", user.panes.tab)


async def test_a_dead_layer_is_marked():
    run = run_with_layers()
    run.find(5, rule="dead-units", severity="warning", subjects=["body.0.fc.relu()"])
    async with watching(run) as user:
        await user.press("8")
        await user.sees("! dead-units", "over time", panel=user.panes.tab)
        assert user.line("relu()", user.panes.tab).startswith("❯")
        assert "! dead-units" in user.line("relu()", user.panes.tab)


async def test_it_says_why_it_is_empty():
    async with watching(FakeRun(3)) as user:
        await user.press("8")
        await user.sees("No layer was seen")
