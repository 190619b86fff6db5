from collections import Counter
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from engine.records.run import Unchecked
from tests.support.runs import END, START, finding
from tui.reports.github import GitHub
from tui.reports.github_masks import MaskGate


@pytest.fixture(autouse=True)
def summary(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    monkeypatch.setenv("GITHUB_WORKSPACE", "/repo")
    return tmp_path / "summary.md"


def lines_of(*records, end=END, warn=pytest.fail):
    written = []
    sink = GitHub(written.append, warn)
    for record in (START, *records, end):
        sink(record)
    return "".join(written).splitlines()


def test_annotations_follow_the_script_and_sit_on_the_users_line():
    warning = finding(id=0, rule="zero-lr", severity="warning", message="lr is 0")
    error = finding(id=1, step=33, file="/repo/src/a.py", line=19, test="test_a", count=2)
    stop, resume, *annotations = lines_of(warning, error, finding(id=2, withdrawn=True))
    assert resume == f"::{stop.removeprefix('::stop-commands::')}::"
    assert stop != lines_of()[0]
    assert annotations == [
        "::error file=src/a.py,line=19,title=non-finite at step 33"
        "::NaN%0Astep 33, 2 times, /repo/src/a.py:19, in test_a",
        "::warning title=zero-lr at step 0::lr is 0%0Astep 0",
    ]


def test_a_failed_script_is_annotated():
    assert "exit status 3" in lines_of(end=replace(END, status="failed", exit_code=3))[-1]


def test_github_is_sent_no_more_annotations_than_it_keeps(summary):
    findings = [finding(id=n, severity=("error", "warning")[n % 2]) for n in range(30)]
    lines = lines_of(*findings, end=replace(END, status="failed", exit_code=3))[2:]
    assert Counter(line.split()[0] for line in lines) == {"::error": 10, "::warning": 10}
    assert "exit status 3" in lines[-1] and summary.read_text().count("###") == 30


def test_the_summary_of_a_run_with_no_training_does_not_say_no_findings(summary):
    lines_of(end=replace(END, backward_calls=0, optimizer_steps=0))
    assert "## torch-tui: no training seen" in summary.read_text()


@pytest.mark.parametrize("size", [1, 5, 1000])
def test_only_masks_get_through_however_the_output_is_split(size):
    data = b"::error::a\n ::add-mask::b\r::error::c\nx ::add-mask::d\n::add\n::add-mask::e"
    gate = MaskGate("T")
    chunks = [data[at : at + size] for at in range(0, len(data), size)]
    assert b"".join(map(gate, [*chunks, b""])) == (
        b"::error::a\n::T::\n ::add-mask::b\n::stop-commands::T\n::error::c\nx ::add-mask::d\n"
        b"::add\n::T::\n::add-mask::e\n::stop-commands::T\n"
    )


def test_text_stays_text(summary):
    summary.write_text("# earlier\n")
    text = "```\n::error::forged %0A <img src=x> [a](b)\r# head"
    *_, annotation = lines = lines_of(
        finding(message=text, file="a,line=1::b.py", remedy="````"), Unchecked(key="k", text="```")
    )
    assert len(lines) == 3 and "%250A" in annotation
    assert annotation.startswith("::error file=a%2Cline=1%3A%3Ab.py,title=")
    tokens = MarkdownIt().parse(summary.read_text())
    prose = [token.content for token in tokens if token.type == "inline"]
    assert prose == ["earlier", "torch-tui: 1 finding", "error: non-finite", "Not checked"]


def test_an_unwritable_summary_is_a_warning(summary):
    summary.mkdir()
    warnings = []
    assert len(lines_of(finding(), warn=warnings.append)) == 3
    assert "job summary" in warnings[0]
