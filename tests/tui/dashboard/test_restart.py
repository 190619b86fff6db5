"""Restarting from the dashboard, and the question that comes before it."""

import pytest

from tests.support.dashboard import FakeRestarter, FakeRun, watching


def ended(steps):
    run = FakeRun(steps)
    run.end()
    return run


@pytest.mark.parametrize(
    ("loss", "note"),
    [
        (None, "the losses repeat the earlier run up to step 4"),
        (lambda step: 1 / (step + 1) + (step >= 2), "did not repeat: they differ from step 2"),
    ],
)
async def test_restarting_to_a_past_step_says_whether_the_losses_repeated(loss, note):
    first, restarter = ended(6), FakeRestarter(loss=loss)
    async with watching(first, restarter=restarter) as user:
        await user.press("left", "r", "enter")
        await user.sees(note)
        assert "step 4" in user.line("paused") and "viewing" not in user.text()
        await user.press("n")
        assert [first.calls, restarter.runs[0].calls] == [[], [("next_step", None)]]


async def test_a_failed_restart_keeps_the_old_run_on_screen():
    class Failing(FakeRestarter):
        def restart(self, step):
            assert step is None
            raise OSError("train.py has gone")

    async with watching(ended(6), restarter=Failing()) as user:
        await user.press("r", "enter")
        await user.sees("Could not restart: train.py has gone", "step 5")


@pytest.mark.parametrize("keys", [["enter"], ["n", "enter"], ["escape"]])
async def test_anything_but_yes_leaves_the_files_and_the_paused_script_alone(keys):
    run, restarter = FakeRun(6), FakeRestarter(["/project/last.pt", "/data/[b]log.csv"])
    async with watching(run, size=(80, 24), restarter=restarter) as user:
        await user.answer("r", "3")
        await user.sees("   last.pt", "/data/[b]log.csv", "risk 2 files? [y/N]")
        await user.press(*keys)
        await user.sees("Not restarted")
        assert (run.calls, restarter.runs) == ([], []) and "last.pt" not in user.text()


async def test_yes_covers_only_the_files_that_were_named():
    run, restarter = FakeRun(6), FakeRestarter(["/project/log.csv"])
    async with watching(run, restarter=restarter) as user:
        await user.answer("r", "3")
        await user.sees("risk 1 file?")
        await user.answer("", "y")
        await user.sees("Waiting for the script to end")
        restarter.files.append("/project/saved_on_exit.pt")
        run.end("stopped")
        await user.sees("saved_on_exit.pt", "risk 2 files?")
        assert restarter.runs == []
        await user.answer("", "yes")
        await user.sees("Restarted")
        assert run.calls == [("stop",)]


async def test_many_files_are_counted_by_folder_and_the_question_still_fits():
    files = [f"/project/out/{number}.pt" for number in range(500)]
    async with watching(ended(6), size=(80, 24), restarter=FakeRestarter(files)) as user:
        await user.press("r", "enter")
        await user.sees("out/0.pt", "and 495 more, in out/", "risk 500 files?")


async def test_quitting_while_a_restart_waits_starts_nothing():
    run, restarter = FakeRun(6), FakeRestarter()
    async with watching(run, restarter=restarter) as user:
        await user.press("r", "enter")
        await user.sees("Waiting for the script to end")
        await user.press("q")
        run.end("stopped")
        await user.until(lambda: user.app._exit)
    assert (run.calls, restarter.runs) == ([("stop",)], [])
