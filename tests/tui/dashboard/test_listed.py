"""The setup, what is listed beside the findings, where selecting leads, and the ten tabs."""

from dataclasses import replace

from engine.records.base import Place
from engine.records.inspection import Evaluation
from engine.records.loop import DeviceMemory
from engine.records.run import Finding, Resumed
from engine.records.trends import Suspicion
from tests.support.dashboard import FILE, FakeRun, watching
from tests.support.sample_records import SETUP, SPIKE
from tui.dashboard import keys
from tui.dashboard.tabs import TABS

SMALL = (80, 24)


def warning(rule, **fields):
    return Finding(rule=rule, severity="warning", step=3, message=f"About {rule}.", **fields)


def prose(user):
    return " ".join(word for word in user.text(user.panes.findings).split() if word not in "│┃█")


async def test_the_setup_shows_at_its_step_and_in_full_at_any():
    run = FakeRun(1)
    run.feed(SETUP)
    async with watching(run, SMALL) as user:
        await user.sees("0.40% trainable", "bfloat16 in embed", "0 to 150000", "38% ignored")
        run.train(5)
        run.halt()
        await user.stops_seeing("bfloat16 in embed")
        await user.until(lambda: "38% of the labels ignored" in prose(user))
        await user.press("S")
        await user.sees("base.embed", "8×24")
        assert user.line("base.embed").split() == ["frozen", "1.5M", "bfloat16", "base.embed"]
        await user.press("escape")
        await user.answer("g", "0")
        await user.sees("bfloat16 in embed", "gradient norm")


async def test_a_spike_is_listed_but_not_counted_and_selecting_it_explains_it():
    run = FakeRun(20)
    run.feed(replace(SPIKE, step=5, of="grad_norm", rows=[], samples=None, layer=None), SPIKE)
    async with watching(run) as user:
        await user.sees("No findings so far.", "▲ spike", "gradient norm 6.91, usually 2.1")
        assert "warning" not in user.text() and user.app.view.cursor is None
        await user.click_on("step 12")
        await user.sees("viewing step 12", "blocks.2.attn jumped first")
        assert "2 of 32 rows give 71% of the loss: samples 4811 and 90212" in prose(user)
        assert "rows 30 and 4" in prose(user) and user.panes.tab.TITLE == "Layers"
        await user.press("down")
        await user.sees("viewing step 5")


async def test_a_suspicion_is_no_finding_even_with_a_findings_id():
    run = FakeRun(20)
    suspected = warning("not-learning")
    run.feed(Resumed(), Suspicion(finding=suspected))
    async with watching(run) as user:
        await user.sees("◌ not-learning", "suspected", "No findings so far.")
        await user.click_on("◌ not-learning")
        run.find(2, samples=[77])
        await user.sees("1 error", "It is a")
        assert "warning" not in user.text(user.panes.header)
        run.feed(Suspicion(finding=replace(suspected, withdrawn=True)))
        await user.stops_seeing("not-learning")
        assert user.app.view.finding is None
        await user.click_on("✕ non-finite")
        await user.sees("from sample 77")


async def test_selecting_turns_to_what_shows_it():
    shown = {
        "dead-units": "Layers",
        "wrong-schedule": "learning rate",
        "repeated-data": "Source",
        "loss-divergence": "loss",
        "vanishing-gradient": "Parameters",
        "memory-growth": "device memory",
        "twin-mismatch": "Twins",
        "not-learning": "loss",
        "wrong-labels": "Source",
    }
    run = FakeRun(5)
    run.feed(Resumed(), DeviceMemory(step=1, device="cuda:0", allocated_bytes=1, peak_bytes=1))
    for number, rule in enumerate(shown):
        run.feed(warning(rule, id=number, file=FILE, line=9, subjects=["cuda:0"]))
    async with watching(run, SMALL) as user:
        for finding in user.app.view.findings:
            user.app.view.select(finding)
            charts = [panel.subject.title for panel in user.panes.charts.panels if panel.subject]
            assert shown[finding.rule] in (user.panes.tab.TITLE, *charts), finding.rule


async def test_each_pane_has_one_key_live_and_in_a_recording_and_all_fit_in_80_columns():
    bound = [key for command in keys.COMMANDS for key in command.keys.split(",")]
    assert len(bound) == len(set(bound))
    async with watching(FakeRun(3), SMALL) as user:
        await user.sees(*(f"{key} {short}" for key, short in TABS.values()), "c charts")
    async with watching(FakeRun(3), SMALL, live=False) as user:
        for title in ("Layers", "Batch", "Time", "Parameters"):
            await user.press(TABS[title].key)
            assert title == user.panes.tab.TITLE
        await user.press("7")
        await user.sees("A recording has no Python pane.")


async def test_the_table_keys_act_on_the_table_in_front():
    async with watching(FakeRun(3)) as user:
        await user.press("8", "slash", "a", "enter")
        layers = user.panes.tab
        assert (layers.TITLE, layers.pattern, user.panes.parameters.pattern) == ("Layers", "a", "")
        await user.press("escape", "4", "v")
        assert not layers.pattern and user.panes.tab is user.panes.parameters


async def test_source_follows_the_prompts_frame_until_the_script_moves():
    run = FakeRun(3)
    async with watching(run) as user:
        await user.answer("p", "down")
        moved = {"place": Place(file="/lib/trainer.py", line=2), "source": "a = 1\nb = 2\n"}
        run.feed(Evaluation(request=1, text="> trainer.py:2", **moved))
        await user.sees("> trainer.py:2")
        await user.press("escape", "5")
        await user.sees("▶   2  b = 2")
        run.train(1)
        run.halt()
        await user.sees("▶  20  line_20")
