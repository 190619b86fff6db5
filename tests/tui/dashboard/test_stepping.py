"""Journeys that drive the script."""

import threading

import pytest

from engine.records.base import Place
from engine.records.inspection import Evaluation
from engine.records.loop import Backward
from engine.records.run import Output, Paused, Resumed, Stopping, Unchecked
from tests.support.dashboard import FILE, FakeRun, watching


async def test_it_paints_before_the_script_has_said_anything():
    async with watching(FakeRun(), size=(80, 24)) as user:
        await user.sees("train.py", "running", "step 0", "Starting", "nothing yet")
        for title in ("loss", "gradient norm", "saved bytes", "parameter delta", "findings"):
            assert title in user.text()


async def test_the_stepping_keys_reach_the_script_and_the_header_follows():
    run = FakeRun(5, max_steps=20)
    async with watching(run) as user:
        header = user.panes.header
        await user.sees("paused", "step 4", "cpu", "10 steps/s", "25%, 1.5 s left", panel=header)
        await user.press("n", "s", "f", "space")
        run.feed(Resumed())
        run.train(2)
        await user.sees("running", "step 6", panel=header)
        await user.press("space", "x")
        await user.sees("x again terminates it")
        assert run.calls == [
            ("next_step", None),
            ("next_microbatch",),
            ("run_to_finding",),
            ("resume",),
            ("pause",),
            ("stop",),
        ]
        run.end("stopped", message="stopped by the user")
        await user.sees("finished", "stopped by the user", panel=header)
        await user.press("n")
        await user.sees("The script has ended")
        assert user.app.is_running and len(run.calls) == 6


async def test_a_pause_inside_a_step_shows_its_microbatch_and_line():
    run = FakeRun(1)
    for step, microbatch in [(0, 1), (0, 2), (0, 3), (1, 0), (1, 1)]:
        figures = {"loss": 0.625, "grad_norm": 7.5, "saved_bytes": 1, "tracks": [0]}
        run.feed(Backward(step=step, microbatch=microbatch, **figures))
    place = Place(file=FILE, line=33)
    run.feed(Paused(step=1, microbatch=2, backward_calls=6, point="backward", place=place))
    async with watching(run) as user:
        await user.sees("microbatch 2/4", "loss 0.625", "grad norm 7.5", "train.py:33")
        await user.press("5")
        await user.sees("line_33")
        assert "▶" in user.line("line_33")


async def test_go_to_runs_forward_and_looks_back():
    run = FakeRun(10)
    async with watching(run) as user:
        await user.answer("g", "3")
        await user.sees("viewing step 3")
        await user.answer("g", "soon")
        await user.sees("'soon' is not a step")
        await user.press("escape")
        await user.answer("g", "40")
        await user.stops_seeing("viewing step")
        assert run.calls == [("run_to", 40)]


async def test_a_bad_condition_can_be_mended_in_place():
    run = FakeRun(2)
    async with watching(run) as user:
        await user.answer("u", "los")
        await user.sees("is not a condition")
        await user.answer("", "s>5")
        await user.stops_seeing("is not a condition")
        assert run.calls == [("run_until", "loss>5")]


@pytest.mark.parametrize("key", ["q", "ctrl+c"])
async def test_quitting_waits_for_the_script_to_stop(key):
    run = FakeRun(2)
    async with watching(run) as user:
        await user.press(key)
        await user.sees("q again terminates it")
        assert run.calls == [("stop",)] and not user.app._exit
        run.end("stopped")
        await user.until(lambda: user.app._exit)


async def test_quitting_twice_insists():
    run = FakeRun(2)
    async with watching(run) as user:
        await user.press("q", "q")
        assert run.calls == [("stop",), ("stop",)] and user.app._exit


async def test_closing_from_outside_leaves_the_script_alone():
    run, hung_up = FakeRun(2), threading.Event()
    async with watching(run, closing=hung_up.is_set) as user:
        hung_up.set()
        await user.until(lambda: user.app._exit)
    assert run.calls == []


async def test_a_crash_shows_its_traceback_and_the_dashboard_stays():
    run = FakeRun(3)
    async with watching(run, size=(80, 24)) as user:
        long = "RuntimeError: " + "shapes differ " * 8 + "THE END"
        run.feed(Output(text=f"Traceback (most recent call last):\n{long}\n", step=2))
        run.end("failed", 1)
        await user.sees("failed", "exited with status 1", "Traceback", "THE END")


async def test_quitting_a_script_that_is_already_stopping_does_not_hurry_it():
    run = FakeRun(2)
    async with watching(run) as user:
        await user.press("x", "q")
        await user.sees("q again terminates it")
        assert run.calls == [("stop",)]


async def test_the_header_says_that_it_waits_for_a_script_at_its_step_limit():
    run = FakeRun(2)
    async with watching(run) as user:
        run.feed(Resumed(), Stopping(reason="reached --max-steps 2"))
        await user.sees("Waiting for the script to end: reached --max-steps 2.")


async def test_no_findings_is_said_only_of_training_that_was_seen():
    run = FakeRun()
    async with watching(run) as user:
        run.end()
        await user.sees("No training seen.")
        run.feed(Unchecked(key="unwatched", text="no msgspec"))
        await user.sees("Not watched in full.")


async def test_the_python_prompt_shows_answers_and_recalls_history():
    run = FakeRun(2)
    async with watching(run) as user:
        await user.answer("p", "x.q")
        run.feed(Evaluation(request=1, text="AttributeError: [/bold]", failed=True))
        await user.sees(">>> x.q", "AttributeError: [/bold]", panel=user.panes.python)
        await user.answer("", "n")
        await user.press("up", "up", "down", "up", "enter")
        assert run.calls == [("evaluate", source, 0) for source in ("x.q", "n", "x.q")]
        run.feed(Resumed())
        await user.answer("", "y")
        await user.sees("Python runs in the paused script")
        assert len(run.calls) == 3


async def test_a_script_that_asks_for_input_can_be_answered():
    run = FakeRun()
    async with watching(run) as user:
        run.feed(Output(text="Overwrite? "))
        await user.sees("press i", "Overwrite?")
        await user.answer("i", "y")
        run.feed(Output(text="y\n(Pdb) "))
        await user.sees("(Pdb)")
        await user.answer("i", "n")
        await user.answer("", "c")  # the prompt stays for as long as the debugger does
        await user.press("s")
        typed = [("send_input", text) for text in ("y\n", "n\n", "c\n")]
        assert run.calls == [*typed, ("next_microbatch",)]


async def test_a_long_silence_points_to_the_input_key(monkeypatch):
    monkeypatch.setattr("tui.dashboard.session.QUIET_S", 0)
    async with watching(FakeRun()) as user:
        await user.sees("If it wants input, press i")


async def test_a_recording_has_no_controls():
    run = FakeRun(5)
    async with watching(run, live=False) as user:
        assert "microbatch" not in user.text() and "Python" not in user.text()
        await user.press("n")
        await user.sees("This is a recording")
        run.train(2)
        await user.sees("step 6", panel=user.panes.header)
        run.history.add_notice("The recording was cut short.", ends_run=True)
        await user.sees("cut short", "finished")
        await user.press("q")
        assert user.app._exit and run.calls == []
