"""`--format github`: annotations on the user's lines, and a job summary."""

import os
import re
import secrets
import shlex
from collections.abc import Callable

from engine.records.base import Record
from engine.records.run import Finding, RunEnded, RunStarted

from ..text import clean, counted, duration, location
from .document import finding_lines
from .gates import Gates
from .github_masks import MaskGate
from .outcome import Outcome
from .text import ending, gate_tally

MAX_ANNOTATIONS = 10  # GitHub keeps this many errors for a step, and as many warnings
MAX_FINDINGS = 50  # in the summary, which GitHub limits to 1 MiB
MAX_BLOCK_CHARACTERS = 4_000
_IN_MESSAGE = {ord(character): f"%{ord(character):02X}" for character in "%\r\n"}
_IN_PROPERTY = {ord(character): f"%{ord(character):02X}" for character in "%\r\n:,"}


class GitHub:
    """A sink. `write` gets whole lines for stdout.

    Workflow commands are off while the script runs, so nothing that it prints can pass for one.
    The exception is a mask, if the script's output goes through a `mask_gate`.
    """

    def __init__(
        self,
        write: Callable[[str], object],
        warn: Callable[[str], None],
        gates: Gates | None = None,
    ) -> None:
        self.failed = False
        self._write = write
        self._warn = warn
        self._outcome = Outcome(gates)
        self._token = secrets.token_hex(16)
        self._cwd: str | None = None

    def mask_gate(self) -> MaskGate:
        return MaskGate(self._token)

    def __call__(self, record: Record) -> None:
        self._outcome(record)
        if isinstance(record, RunStarted):
            self._cwd = record.cwd
            self._write(f"::stop-commands::{self._token}\n")
        elif isinstance(record, RunEnded):
            findings = sorted(self._outcome.findings, key=lambda f: f.severity != "error")
            self._write(f"::{self._token}::\n")
            self._annotate_all(findings, record)
            if path := os.environ.get("GITHUB_STEP_SUMMARY"):
                self._append(path, self._summary(findings, record))

    def _annotate_all(self, findings: list[Finding], end: RunEnded) -> None:
        trouble = ending(end) if end.status == "failed" else ""
        trouble = trouble or "could not be watched" * self._outcome.unwatched
        errors = [f"The script {trouble}"] if trouble else []
        errors += [r.line for r in self._outcome.gates.results if r.status == "failed"]
        del errors[MAX_ANNOTATIONS:]
        for severity, taken in (("error", len(errors)), ("warning", 0)):
            alike = [finding for finding in findings if finding.severity == severity]
            for finding in alike[: MAX_ANNOTATIONS - taken]:
                self._annotate(finding)
        for text in errors:
            self._command("error", {"title": "torch-tui"}, clean(text))

    def _annotate(self, finding: Finding) -> None:
        properties = {}
        if finding.file:
            root = os.environ.get("GITHUB_WORKSPACE") or self._cwd
            properties["file"] = location(finding.file, None, root)
            if finding.line is not None:
                properties["line"] = str(finding.line)
        properties["title"] = f"{finding.rule} at step {finding.step}"
        self._command(finding.severity, properties, "\n".join(finding_lines(finding, self._cwd)))

    def _command(self, name: str, properties: dict[str, str], message: str) -> None:
        listed = ",".join(
            f"{key}={text.translate(_IN_PROPERTY)}" for key, text in properties.items()
        )
        self._write(f"::{name} {listed}::{message.translate(_IN_MESSAGE)}\n")

    def _summary(self, findings: list[Finding], end: RunEnded) -> str:
        start = self._outcome.start
        work = f"{counted(end.optimizer_steps, 'optimizer step')} in {duration(end.duration_s)}"
        verdict = counted(len(findings), "finding") if findings else self._outcome.without_findings
        gates = self._outcome.gates.results
        parts = [
            f"## torch-tui: {', '.join([verdict, *gate_tally(gates)])}",
            _block([shlex.join(start.argv) if start else "", f"{ending(end)}: {work}"]),
        ]
        if gates:
            parts += ["### Gates", _block([result.line for result in gates])]
        for finding in findings[:MAX_FINDINGS]:
            parts.append(f"### {finding.severity}: {finding.rule}")
            parts.append(_block(finding_lines(finding, self._cwd)))
        if more := len(findings[MAX_FINDINGS:]):
            parts.append(f"And {counted(more, 'more finding')}: `--report FILE` lists all.")
        if unchecked := self._outcome.unchecked:
            parts += ["### Not checked", _block(unchecked)]
        return "\n" + "\n\n".join(parts) + "\n"

    def _append(self, path: str, text: str) -> None:
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            self.failed = True
            self._warn(f"cannot write the job summary {path}: {error.strerror}")


def _block(lines: list[str]) -> str:
    """Fenced, so that none of it is Markdown or HTML, with a fence that it cannot close."""
    text = "\n".join(map(clean, lines))
    if len(text) > MAX_BLOCK_CHARACTERS:
        text = text[:MAX_BLOCK_CHARACTERS] + "..."
    fence = "`" * (max(map(len, re.findall("`+", text) + ["``"])) + 1)
    return f"{fence}text\n{text}\n{fence}"
