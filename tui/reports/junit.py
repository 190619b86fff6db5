"""`--junit FILE`: a test case for the script, each gate, each finding, and each rule with none."""

import shlex
from collections.abc import Callable
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from engine.records.autograd import GradientChecked
from engine.records.base import Record
from engine.records.run import Finding, Hello, RunEnded
from engine.records.updates import Twin
from engine.rules import RULES

from ..text import clean, location
from .document import Document, finding_lines
from .gates import Gates
from .outcome import FAILING
from .text import ending

CLASS = "torch-tui"
_GATE_TAGS = {"failed": "failure", "unknown": "error", "skipped": "skipped"}


class JUnit(Document):
    def __init__(
        self, path: Path, fail_on: str, warn: Callable[[str], None], gates: Gates | None = None
    ) -> None:
        super().__init__(path, warn, gates)
        self._failing = FAILING[fail_on]
        self._idle = {  # rules that have had nothing to judge yet, and why
            "wrong-backward": "no custom function was checked: see --gradcheck",
            "twin-mismatch": "no twins were declared",
            "rank-divergence": "this process saw one rank",
        }
        self._ranks: set[int] = set()

    def __call__(self, record: Record) -> None:
        if isinstance(record, GradientChecked):
            self._idle.pop("wrong-backward", None)
        elif isinstance(record, Twin) and record.declared:
            self._idle.pop("twin-mismatch", None)
        elif isinstance(record, Hello):
            self._ranks.add(record.rank)
            if len(self._ranks) > 1:
                self._idle.pop("rank-divergence", None)
        super().__call__(record)

    def _text(self, end: RunEnded) -> str:
        start, findings = self._outcome.start, self._outcome.findings
        suite = Element("testsuite", name=clean(shlex.join(start.argv)) if start else CLASS)
        script = _case(suite, "script", time=f"{end.duration_s:.3f}")
        if end.status == "failed":
            SubElement(script, "error", message=clean(ending(end)))
        elif self._outcome.unwatched and self._failing:
            SubElement(script, "error", message="the script could not be watched")
        for result in self._outcome.gates.results:
            case, message = _case(suite, clean(result.name)), clean(result.message)
            if result.status == "passed":
                SubElement(case, "system-out").text = message
            else:
                SubElement(case, _GATE_TAGS[result.status], message=message)
        for finding in findings:
            self._add_finding(suite, finding, start.cwd if start else None)
        found = {finding.rule for finding in findings}
        for rule in (rule.name for rule in RULES if rule.name not in found):
            case = _case(suite, rule)
            if start and f"{rule}:*" in start.ignores:
                SubElement(case, "skipped", message="ignored")
            elif rule in self._idle:
                SubElement(case, "skipped", message=self._idle[rule])
            elif self._outcome.unwatched:
                SubElement(case, "skipped", message="the script could not be watched")
            elif not (end.backward_calls or end.optimizer_steps):
                SubElement(case, "skipped", message="no training seen")
        for text in map(clean, self._outcome.unchecked):
            SubElement(_case(suite, f"not checked: {text}"), "skipped", message=text)

        counts = {"tests": str(len(suite)), "time": script.attrib["time"]}
        for name, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            counts[name] = str(len(suite.findall(f"testcase/{tag}")))
        suite.attrib.update(counts)
        root = Element("testsuites", {"name": CLASS, **counts})
        root.append(suite)
        indent(root)
        return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'

    def _add_finding(self, suite: Element, finding: Finding, cwd: str | None) -> None:
        # The first keeps the rule's bare name, so that a CI shows one case going from pass to fail.
        classname = clean(finding.test or CLASS)
        alike = sum(
            case.attrib["classname"] == classname and case.attrib["name"].split()[0] == finding.rule
            for case in suite
        )
        case = _case(suite, finding.rule + (f" ({alike + 1})" if alike else ""))
        case.set("classname", classname)
        if finding.file:
            case.set("file", location(finding.file, None, cwd))
            if finding.line is not None:
                case.set("line", str(finding.line))
        text = "\n".join(finding_lines(finding, cwd))
        if finding.severity in self._failing:
            SubElement(
                case, "failure", message=clean(finding.message), type=finding.rule
            ).text = text
        else:
            SubElement(case, "system-out").text = f"{finding.severity}: {text}"


def _case(suite: Element, name: str, **attributes: str) -> Element:
    return SubElement(suite, "testcase", {"classname": CLASS, "name": name, **attributes})
