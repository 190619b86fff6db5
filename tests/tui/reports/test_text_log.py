from dataclasses import replace

import pytest

from engine.records.loop import Backward, Step
from engine.records.run import Finding, Output, RunEnded, RunStarted, Unchecked
from tui.reports.text import TextLog

START = RunStarted(argv=["train.py", "--name", "a b"], cwd="/project", started_at=0.0, seed=7)
END = RunEnded(status="completed", exit_code=0, backward_calls=6, optimizer_steps=3, duration_s=2)
FINDING = Finding(
    rule="non-finite",
    severity="error",
    step=3,
    message="What happened.",
    evidence=["The evidence."],
    remedy="What to try.",
    file="/project/train.py",
    line=19,
)


def logged(records, **options):
    lines = []
    log = TextLog(lines.append, **options)
    for record in records:
        log(record)
    return lines


def training(steps, optimizer=True):
    for step in range(steps):
        for rank in (0, 1):
            common = {"step": step, "loss": 0.5, "grad_norm": 2.0, "rank": rank}
            yield Backward(microbatch=0, saved_bytes=2048, **common)
            if optimizer:
                yield Step(track=0, track_step=step, delta_norm=0.001, lrs=[0.1], **common)


def test_a_step_that_was_clipped_says_from_what():
    step = Step(step=0, track=0, track_step=0, loss=0.5, grad_norm=1.0, delta_norm=0.1)
    cut, spared = (logged([replace(step, grad_norm_before_clip=n), END])[0] for n in (568.0, 1.0))
    assert "grad_norm 1 (clipped from 568)  delta" in cut and "grad_norm 1  delta" in spared


def test_a_whole_log():
    later = [replace(FINDING, count=27), Unchecked(key="a", text="LBFGS updates"), END]
    assert logged([START, *training(1), FINDING, *later]) == [
        "tui: running train.py --name 'a b' (seed 7)",
        "tui: step 0  loss 0.5  grad_norm 2  delta_norm 1e-3  lr 0.1",
        "tui: error non-finite at step 3, train.py:19",
        "tui:   What happened.",
        "tui:   The evidence.",
        "tui:   What to try.",
        "tui: completed after 2.0 s: 3 optimizer steps, 6 backwards, 1 error",
        "tui:   error non-finite at step 3, train.py:19 (27 times)",
        "tui:   not checked: LBFGS updates",
    ]


@pytest.mark.parametrize("optimizer", [True, False])
@pytest.mark.parametrize(
    ("every", "steps"),
    [(None, [0, 1, 2, 5, 10, 20, 50, 100, 129]), (60, [0, 60, 120, 129]), (0, [])],
)
def test_progress_lines(optimizer, every, steps):
    lines = logged([*training(130, optimizer), END], every=every)
    assert [int(line.split()[2]) for line in lines if line.startswith("tui: step")] == steps


def test_a_name_cannot_forge_a_line_a_colour_or_a_ci_command():
    hostile = "a\n::error::x\r##[error]y\x1b[31m"
    fields = {"message": hostile, "evidence": [hostile], "file": hostile, "test": hostile}
    lines = logged([replace(START, argv=[hostile]), replace(FINDING, **fields), END])
    assert any("::error::x" in line for line in lines)
    for line in lines:
        assert line.startswith("tui: ") and line.isprintable() and "##[" not in line


def test_a_flood_of_findings_gives_a_bounded_log():
    lines = logged([*(replace(FINDING, id=index) for index in range(3000)), END])
    assert len(lines) < 250 and "2,990 more findings" in lines[-1]


def test_after_the_dashboard_the_summary_has_the_traceback_and_the_findings():
    lines = []
    log = TextLog(lines.append)
    log.quiet = True
    traceback = Output(text="noise\r\n" * 5000 + "ValueError: bad\r\n")
    for record in START, *training(3), FINDING, traceback, RunEnded(status="failed", exit_code=1):
        log(record)
    assert lines == []
    log.show_last_output()
    log.summary()
    assert len(lines) < 20 and "tui: | ValueError: bad" in lines
    assert "tui:   error non-finite at step 3, train.py:19: What happened." in lines
    assert lines[-1] == "tui:   non-finite: What to try."
