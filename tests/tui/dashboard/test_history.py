"""Journeys through the past: the cursor, findings, charts, tracks, ranks and a second run."""

import math

from textual import events

from engine.records.loop import Logged, SkippedStep, Step
from engine.records.run import Unchecked
from tests.support.dashboard import FakeRun, chart, watching


async def test_charts_table_and_output_follow_the_cursor():
    async with watching(FakeRun(10)) as user:
        await user.sees("loss  0.1 ")
        await user.press("left", "left", "left", "left", "left", "left", "right")
        await user.sees("viewing step 4", "loss  0.2 ")
        assert " 404 " in user.line("head.weight")
        assert user.text(chart(user, "loss")).split("\n")[1].count("│") == 3
        await user.press("6")
        await user.sees("printed in step 4")
        assert "printed in step 5" not in user.text()
        await user.press("escape")
        await user.sees("printed in step 9", "loss  0.1 ")


async def test_thinned_detail_says_which_step_it_is_from():
    run = FakeRun(3)
    run.train(5, columns=False)
    run.train(2)
    async with watching(run) as user:
        await user.answer("g", "6")
        await user.sees("as of step 2")


async def test_an_error_turns_to_its_tensor_and_selecting_a_finding_jumps_to_its_step():
    run = FakeRun(30, names=[f"layer{i}.weight" for i in range(200)])
    async with watching(run) as user:
        run.find(8, id=1, params=[90], rule="no-gradient", severity="warning", line=70)
        run.find(25, params=[150], evidence=["4 of 4 inputs are negative"], remedy="Clamp it.")
        await user.sees("1 error", "1 warning", "4 of 4 inputs are negative", "Clamp it.")
        row = user.line("layer150.weight")
        assert row.startswith("❯") and "✕ non-finite" in row and "viewing" not in user.text()
        await user.click_on("! no-gradient")
        await user.sees("viewing step 8", "❯ layer90.weight")
        await user.press("up")
        await user.sees("viewing step 25", "❯ layer150.weight")
        await user.press("5")
        await user.sees("line_60", panel=user.panes.source)
        assert "✕" in user.line("line_60", user.panes.source)


async def test_long_evidence_and_unchecked_items_can_be_read_on_a_small_screen():
    run = FakeRun(5)
    run.find(2, evidence=[f"fact {n}" for n in range(12)], remedy="Lower the learning rate.")
    run.feed(Unchecked(key="muon", text="Muon has no oracle"))
    async with watching(run, size=(80, 24)) as user:
        await user.sees("1 unchecked", "read in full")
        await user.press("e", "end")
        await user.sees("fact 11", "Lower the learning rate.", "Muon has no oracle")


async def test_in_a_recording_f_goes_round_the_findings():
    run = FakeRun(30)
    run.find(20)
    run.find(5, id=1, severity="warning")
    run.end()
    async with watching(run, live=False) as user:
        for step in (5, 20, 5):
            await user.press("f")
            await user.sees(f"viewing step {step} ")


async def test_a_spike_survives_a_long_run_and_zoom_and_pan_leave_it_behind():
    run = FakeRun(names=["w"], loss=lambda step: 77.0 if step == 1234 else 1.0)
    run.train(10_000, columns=False)
    async with watching(run) as user:
        loss = chart(user, "loss")
        await user.sees("77 ", panel=loss)
        await user.press("m")
        await user.sees("smooth", "77 ", panel=loss)
        await user.press("plus")
        await user.sees("steps 4999–9999")
        assert "77 " not in user.text(loss)
        await user.press(*["left_square_bracket"] * 4)
        await user.sees("steps 0–5000", "77 ")
        await user.press("0")
        await user.stops_seeing("steps 0–")


async def test_one_chart_goes_full_screen_and_to_a_log_scale():
    async with watching(FakeRun(7, loss=lambda step: 10.0**-step)) as user:
        await user.press("tab", "z", "l")
        await user.sees(" log ")
        loss = chart(user, "loss")
        assert loss.size.width == 120 and "Parameters" not in user.text()
        middle = user.text(loss).split("\n")[loss.size.height // 2]
        assert 40 < min(x for x, glyph in enumerate(middle) if "⠁" <= glyph <= "⣿") < 80
        await user.press("escape")
        await user.sees("Parameters", "gradient norm")
        assert " log " not in user.text(chart(user, "gradient norm"))


async def test_marks_and_further_charts():
    run = FakeRun(20, loss=lambda step: math.nan if step == 19 else 1.0)
    run.feed(SkippedStep(step=7, track=0, loss_scale=512.0), Logged(step=3, values={"acc": 0.93}))
    async with watching(run) as user:
        await user.sees("loss  NaN", "✕", "▿ skipped", panel=chart(user, "loss"))
        await user.press("c")
        await user.sees("loss scale  512", "acc  0.93", "learning rate  3e-3", "charts 2/2")


async def test_the_mouse_moves_the_cursor_zooms_inspects_and_changes_tabs():
    async with watching(FakeRun(50)) as user:
        loss = chart(user, "loss")
        await user.pilot.click(loss, offset=(1, 3))
        await user.sees("viewing step 0")
        loss.post_message(events.MouseScrollUp(loss, 1, 3, 0, 0, 0, False, False, False))
        await user.sees("steps 0–33")
        await user.click_on("head.weight", times=2)
        await user.sees("Fetching")
        await user.click_on("esc back")
        await user.click_on("Optimizer")
        await user.sees("decayed")


async def test_tracks_overlay_with_a_legend_or_show_singly():
    run = FakeRun(10, tracks=("critic", "actor"))
    async with watching(run, size=(80, 24)) as user:
        await user.sees("● critic", "■ actor", "● 0.1", "■ 0.2")
        await user.press("t", "t", "n")
        await user.sees("track actor", "loss  0.2 ", "head.weight")
        assert "critic" not in user.text() and "body.0.weight" not in user.text()
        assert run.calls == [("next_step", 1)]


async def test_of_many_tracks_the_charts_show_those_near_the_cursor():
    run = FakeRun(tracks=[f"try{n}." for n in range(12)])
    for step in range(12):
        run.feed(Step(step=step, track=step, track_step=0, loss=step, grad_norm=1, delta_norm=1))
    async with watching(run) as user:
        await user.sees("+4 more", "◇ 11", panel=chart(user, "loss"))
        await user.press("tab", "z")
        await user.sees("try4.")
        assert "try0." not in user.text()
        await user.answer("g", "1")
        await user.sees("try0.", "try1.")


async def test_ranks_show_together_or_singly():
    run = FakeRun(10, ranks=2)
    run.find(9, rank=1, ranks=[1], params=[3])
    async with watching(run) as user:
        await user.sees("2 ranks", "● rank 0", "■ rank 1", "✕ non-finite (rank 1)")
        assert " 109 " in user.line("body.0.weight")
        await user.press("k", "k")
        await user.sees("loss  0.2 ", " 1109 ")
        assert "rank 1" in user.line("paused")


async def test_a_long_legend_is_shown_once_and_whole_on_a_small_screen():
    a, b = (FakeRun(3, tracks=("generator", "discriminator")) for _ in range(2))
    async with watching(a, (80, 24), live=False, overlay=b.history) as user:
        await user.sees("● generator A  ■ generator B  ◆ discriminator A  ○ discriminator B")
        assert user.text().count("generator A") == 1


async def test_a_second_run_is_overlaid():
    a, b = FakeRun(10), FakeRun(14, loss=lambda step: 3.0)
    viewed = {"overlay": b.history, "labels": ("old", "new"), "notice": "They part at step 0."}
    async with watching(a, live=False, **viewed) as user:
        await user.sees("● old 0.1", "■ new 3", "They part at step 0.", "in new")
        assert user.line("head.weight").split()[3:5] == ["409", "413"]
