import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from engine.records.run import Unchecked
from tests.support.runs import END, START, finding
from tui.reports.github import GitHub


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
