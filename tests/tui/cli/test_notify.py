import json
from dataclasses import replace

import pytest

from engine.records.spikes import Spike
from engine.records.trends import Suspicion
from tests.support.processes import alive, wait_until
from tests.support.runs import END, START, finding
from tui.cli import notify
from tui.reports.outcome import Outcome

KEEP = "cat >> events"
SECRET = "correct-horse-battery-9"


@pytest.fixture(autouse=True)
def _here(work, monkeypatch):
    monkeypatch.chdir(work.folder)


def started(command, *records):
    warnings = []
    notifier, outcome = notify.Notifier(command, warnings.append), Outcome()
    sink = notifier.sink(outcome, lambda: outcome.exit_status("error"))
    for record in START, *records, END:
        outcome(record)
        sink(record)
    return notifier, warnings


def notified(command, *records):
    notifier, warnings = started(command, *records)
    notifier.close()
    return warnings


def events(work):
    return [json.loads(line) for line in work.read("events").splitlines()]


def test_only_news_makes_a_call(work):
    warning = finding(severity="warning", message="$(touch ran) `touch ran`\n'; touch ran")
    quiet = [Suspicion(finding=finding(id=5)), Spike(step=1, of="loss", value=9.0, usual=1.0)]
    quiet += [replace(warning, count=2), replace(warning, withdrawn=True), warning]
    softened = [finding(id=1), finding(id=1, severity="warning")]
    assert notified(KEEP, warning, *quiet, finding(), *softened) == []
    *found, end = events(work)
    assert [(e["id"], e["severity"]) for e in found] == [(0, "warning"), (0, "error"), (1, "error")]
    assert found[0]["message"] == warning.message and not (work.folder / "ran").exists()
    assert found[1]["text"] == "train.py: error non-finite at step 0: NaN"
    assert (end["type"], end["status"], end["exit_status"]) == ("end", "completed", 1)


def test_a_flood_of_warnings_is_bounded_and_hides_no_error(work):
    flood = [finding(id=n, severity="warning") for n in range(500)]
    notified(KEEP, *flood, finding(id=500))
    *warnings, error, end = events(work)
    assert (len(warnings), error["id"], len(end["findings"])) == (notify.MAX_CALLS, 500, 501)


def test_a_failure_is_told_once_without_secrets(work, monkeypatch):
    monkeypatch.setenv("HOOK_PASSWORD", SECRET)
    (warning,) = notified(f'{KEEP}; echo "refused $HOOK_PASSWORD" >&2; exit 4', finding())
    assert "exited with status 4 (refused <redacted>)" in warning and len(events(work)) == 2


def test_a_call_that_hangs_is_killed_with_its_children(work, monkeypatch):
    command = f"test -e pid && exec {KEEP}; sleep 600 & echo $! > pid; wait"
    notifier, warnings = started(command, finding(message="x" * 200_000))
    child = int(work.read("pid"))
    with monkeypatch.context() as patch:
        patch.setattr(notify, "CALL_S", 0)
        wait_until(lambda: warnings and not alive(child))
    notifier.close()
    assert len(warnings) == 1 and "was killed" in warnings[0]


def test_at_the_exit_findings_that_wait_give_way_to_the_end(work, monkeypatch):
    monkeypatch.setattr(notify, "EXIT_S", 2.0)
    command = f"test -e busy && exec {KEEP}; echo yes > busy; sleep 600"
    notifier, warnings = started(command, finding(), finding(id=1))
    work.read("busy")
    notifier.close()
    assert [event["type"] for event in events(work)] == ["end"] and len(warnings) == 1


def test_a_whole_run_keeps_its_output_its_status_and_its_secrets(work):
    script = work.write_fake("probe = FakeProbe(); probe.train(2); probe.fail_comparison()")
    command = f"{KEEP}; echo noise; echo noise >&2; test ! -e report.json || cp report.json seen"
    options = ("--format", "jsonl", "--report", "report.json", "--fail-on", "never")
    result = work.tui("run", script, *options, "--notify", command, "--", "--api-key", SECRET)
    assert result.returncode == 0 and b"noise" not in result.stdout + result.stderr
    found, end = events(work)
    assert (found["rule"], end["exit_status"]) == ("twin-mismatch", 0)
    assert SECRET not in work.read("events") and json.loads(work.read("seen")) == work.report()
