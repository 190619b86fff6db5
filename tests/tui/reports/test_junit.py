from dataclasses import replace
from xml.etree import ElementTree

import pytest

from engine.records.autograd import GradientChecked
from engine.records.run import Hello, Unchecked
from engine.records.updates import Twin
from engine.rules import RULES
from tests.support.runs import END, START, finding
from tui.reports.junit import JUnit


def suite_of(tmp_path, *records, fail_on="error", start=START, end=END):
    sink = JUnit(tmp_path / "junit.xml", fail_on, pytest.fail)
    for record in (start, *records, end):
        sink(record)
    return ElementTree.parse(tmp_path / "junit.xml").find("testsuite")


def test_a_healthy_run_passes_every_rule(tmp_path):
    judged = [
        Twin(name="t", step=0, max_abs_diff=0.0),
        GradientChecked(step=0, function="F", passed=True, explicit=True),
        *(Hello(rank=rank, pid=1) for rank in (0, 1)),
    ]
    assert suite_of(tmp_path).find("testcase[@name='twin-mismatch']/skipped") is not None
    suite = suite_of(tmp_path, *judged, finding(), finding(withdrawn=True))
    assert [case.get("name") for case in suite] == ["script", *(rule.name for rule in RULES)]
    assert not any(len(case) for case in suite)
    assert (suite.get("tests"), suite.get("failures")) == (str(len(suite)), "0")


@pytest.mark.parametrize(("fail_on", "failures"), [("error", 2), ("warning", 3), ("never", 0)])
def test_findings_fail_as_the_exit_status_does(tmp_path, fail_on, failures):
    found = [finding(id=0), finding(id=1), finding(id=2, rule="zero-lr", severity="warning")]
    suite = suite_of(tmp_path, *found, fail_on=fail_on)
    assert int(suite.get("failures")) == len(suite.findall("testcase/failure")) == failures
    assert [case.get("name") for case in suite][1:4] == ["non-finite", "non-finite (2)", "zero-lr"]
    assert len(suite.findall("testcase/system-out")) == 3 - failures


def test_a_finding_names_its_line_and_its_test(tmp_path):
    found = finding(file="/project/net.py", line=9, test="test_net.py::test_a", remedy="Clamp it.")
    case = suite_of(tmp_path, found).find("testcase[failure]")
    assert [case.get(name) for name in ("classname", "file", "line")] == [found.test, "net.py", "9"]
    assert case.find("failure").text.endswith("Clamp it.")


def test_what_was_not_checked_is_never_a_pass(tmp_path):
    crashed = replace(END, status="failed", exit_code=3, backward_calls=0, optimizer_steps=0)
    suite = suite_of(tmp_path, Unchecked(key="k", text="Muon"), end=crashed)
    assert "exit status 3" in suite.find("testcase/error").get("message")
    assert int(suite.get("skipped")) == len(RULES) + 1 == len(suite) - 1


def test_text_stays_text(tmp_path):
    text = ']]></failure><testcase name="x"/>&amp;'
    bad = finding(message=f"{text}\x00\x1b[31m\udc80\ufffe", test=text, file=text)
    suite = suite_of(tmp_path, bad, start=replace(START, argv=["\x01"]))
    assert suite.find("testcase/failure").get("message") == text + r"\x00\udc80\ufffe"
    assert "x" not in [case.get("name") for case in suite]
