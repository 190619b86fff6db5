"""The dashboard on a real terminal, and in front of a real script."""

import sys

import pytest

from tests.support.dashboard import really_running, watching
from tests.support.processes import ROOT, Terminal, Workspace

SHOW = f"""\
import signal, sys
signal.signal(signal.SIGHUP, signal.SIG_IGN)
sys.path.insert(0, {str(ROOT)!r})
from tests.support.dashboard import FakeRun
from tui.dashboard import show
from tui.dashboard.panes.memory import Memory

Memory.draw = lambda *_: 1 / 0
run = FakeRun(3)
try:
    show(run.history, run)
    outcome = "returned"
except ZeroDivisionError:
    outcome = "raised"
open("outcome", "w").write(f"{{outcome}} {{run.calls}} {{'torch' in sys.modules}}")
"""
TRAIN = """\
import torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    if step == 2:
        print("hello", input("Your name? "))
    optimizer.zero_grad()
    for microbatch in range(2):
        loss = model(torch.ones(2)).square().sum()
        (loss * (float("nan") if step == 4 else 1)).backward()
    optimizer.step()
"""


@pytest.fixture
def shown(tmp_path):
    workspace = Workspace(tmp_path)
    terminal = Terminal(workspace, workspace.write(SHOW, "show.py"), command=[sys.executable])
    terminal.expect("head.weight")
    yield terminal, workspace
    terminal.process.kill()


def test_an_exception_reaches_the_caller_with_the_terminal_restored(shown):
    terminal, workspace = shown
    terminal.type("4")
    assert terminal.wait() == 0
    assert workspace.read("outcome") == "raised [] False"
    assert terminal.seen.rindex(b"\x1b[?1049l") > terminal.seen.rindex(b"\x1b[?1049h")
    assert b"Traceback" not in terminal.seen


def test_losing_the_terminal_closes_the_dashboard_and_leaves_the_script_alone(shown):
    terminal, workspace = shown
    terminal.hang_up()
    assert workspace.read("outcome") == "returned [] False"


def test_keys_typed_in_one_burst_go_where_they_were_meant(shown):
    terminal, workspace = shown
    terminal.type("g144\rnqq")
    calls = [("run_to", 144), ("next_step", None), ("stop",), ("stop",)]
    assert workspace.read("outcome") == f"returned {calls} False"


async def test_debugging_a_real_script(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(TRAIN)
    with really_running(str(script)) as run:
        async with watching(run) as user:
            header = user.panes.header
            await user.sees("paused", "step 0", panel=header)
            await user.press("s")
            await user.sees("paused", "step 1", "microbatch 1/2", panel=header)
            await user.answer("p", "step+41")
            await user.sees("42", panel=user.panes.python)
            await user.press("escape", "space")
            await user.sees("press i")
            await user.answer("i", "me")
            await user.sees("paused", "step 4", "1 error", panel=header)
            await user.press("6")
            await user.sees("hello me")
            await user.press("1", "enter")
            await user.sees("histogram of gradient", "no finite values")
            await user.press("q")
            await user.until(lambda: user.app._exit)
        assert run.history.state().end.status == "stopped"
