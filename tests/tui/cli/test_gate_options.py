"""Gates on the command line and in `[tool.tui]`, and `tui open --step`."""

import json
import shlex

import pytest
from click.testing import CliRunner

from tests.support.processes import Terminal
from tests.support.runs import END, START, run, write
from tui import dashboard
from tui.cli import cli
from tui.cli import open as open_command


@pytest.fixture
def tui(work, monkeypatch):
    monkeypatch.chdir(work.folder)
    monkeypatch.setattr(open_command, "on_terminal", lambda: True)
    work.write("raise SystemExit('must not start')")
    write(work.folder / "a.tui", run(5))
    write(work.folder / "idle.tui", [START, END])
    return lambda typed: CliRunner().invoke(cli, shlex.split(typed), catch_exceptions=False)


@pytest.mark.parametrize(
    ("typed", "setting", "expected"),
    [
        ("run train.py --expect 'loss <'", "", "--expect: 'loss <' is not a condition"),
        ("run train.py --fail-when '1 > 2'", "", "names no value"),
        ("run train.py --notify ' '", "", "--notify needs a command"),
        ("run train.py", "expect = ['loss']", "[tool.tui] expect: 'loss' is not a condition"),
        ("run train.py", "fail-when = [5]", "fail-when must be a list of strings"),
        ("run train.py", "notify = 'touch ran'", "give --notify on the command line"),
        ("open a.tui --step 5", "", "--step 5: the recording has steps 0 to 4"),
        ("open a.tui --step -1 --headless", "", "the recording has steps 0 to 4"),
        ("open idle.tui --step 0", "", "holds no training"),
    ],
)
def test_wrong_usage_gets_one_clear_line(tui, work, typed, setting, expected):
    work.write(f"[tool.tui]\n{setting}", "pyproject.toml")
    result = tui(typed)
    assert result.exit_code == 2 and expected in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_open_puts_the_cursor_on_the_step(tui, monkeypatch):
    cursors = []
    monkeypatch.setattr(dashboard, "show", lambda history, at_step: cursors.append(at_step))
    assert [tui(f"open a.tui {more}").exit_code for more in ("--step 0", "--step 4", "")] == [0] * 3
    assert cursors == [0, 4, None]


def test_open_judges_a_recording(tui, work):
    assert tui("open a.tui --expect 'loss < 0.21'").exit_code == 0
    result = tui("open a.tui --fail-when 'loss < 0.3'")
    assert result.exit_code == 1 and "held at step 3, with loss = 0.25" in result.stderr
    work.write("[tool.tui]\nexpect = 'loss < 0.1'", "pyproject.toml")
    assert tui("open a.tui --headless").exit_code == 1


def test_fail_fast_stops_at_a_gate_and_the_options_add_to_the_table(work):
    work.write("[tool.tui]\nexpect = ['grad_norm == 2']\nfail-on = 'never'", "pyproject.toml")
    script = work.write_fake("FakeProbe().train_until('never')")
    options = ("--fail-when", "loss < 0.3", "--fail-fast", "--report", "report.json")
    assert work.tui("run", script, *options, "--record", "a.tui").returncode == 1
    report = work.report()
    assert report["message"] == "--fail-fast, at fail-when 'loss < 0.3'"
    assert [gate["status"] for gate in report["gates"]] == ["passed", "failed"]
    *_, first, second, _ = work.tui("export", "a.tui", "--to", "jsonl").stdout.splitlines()
    assert [json.loads(first), json.loads(second)] == [
        {"type": "gate", **g} for g in report["gates"]
    ]


def test_the_dashboard_names_a_failed_gate_and_so_does_the_summary(work):
    script = work.write_fake("FakeProbe().train(5)")
    notify = ("--notify", "echo no$((1 + 1))ise; cat > event")
    terminal = Terminal(work, "run", script, "--play", "--fail-when", "loss < 0.3", *notify)
    terminal.expect("held at step 3")
    assert '"exit_status": 1' in work.read("event")  # while the dashboard is still open
    terminal.type("q")
    assert terminal.wait() == 1
    assert b"1 gate failed" in terminal.seen and b"no2ise" not in terminal.seen
