"""The log lines of a headless run, and the summary that closes every run."""

import os
import shlex
from collections import Counter
from collections.abc import Callable

import click

from engine.records.base import Record
from engine.records.capsules import Capsule
from engine.records.gates import GateResult
from engine.records.run import UNWATCHED, Finding, Output, RunEnded, RunStarted, Unchecked
from engine.rules.wording.commands import best_capsule, replay_command

from ..text import byte_size, clean, counted, duration, location
from ..wording import samples_line
from .gates import Gates
from .outcome import Outcome
from .progress import ProgressLog

MAX_FULL_FINDINGS = 50
MAX_SUMMARY_LINES = 10  # of findings, and of things not checked
MAX_LINE_CHARACTERS = 2_000
LAST_OUTPUT_CHARACTERS = 8_000
LAST_OUTPUT_LINES = 15
_COLOURS = {"error": "red", "failed": "red", "warning": "yellow", "completed": "green"}


def wants_colour(is_terminal: bool) -> bool:
    return is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


class TextLog:
    """A sink. `write_line` gets lines without their newline.

    `every` is for `ProgressLog`. While `quiet`, as under the dashboard, the log only keeps count.
    """

    def __init__(
        self,
        write_line: Callable[[str], object],
        every: int | None = None,
        colour: bool = False,
        gates: Gates | None = None,
    ) -> None:
        self.outcome = Outcome(gates)
        self.quiet = False
        self.summarised = False
        self.notes: list[str] = []  # warnings that follow the first line
        self._last_output = ""
        self._write_line = write_line
        self._colour = colour
        self._progress = ProgressLog(self._say_unless_quiet, every)
        self._told: dict[int, tuple[str, bool]] = {}

    def __call__(self, record: Record) -> None:
        was_unwatched = self.outcome.unwatched
        self.outcome(record)
        self._progress(record)
        if self.quiet:
            if isinstance(record, Output):
                self._last_output = (self._last_output + record.text)[-LAST_OUTPUT_CHARACTERS:]
        elif isinstance(record, RunStarted):
            self.say(f"running {shlex.join(record.argv)} (seed {record.seed})")
            self.wake()
        elif isinstance(record, Finding):
            self._finding(record)
        elif isinstance(record, Capsule):
            self.say(_capsule_line(record))
        elif isinstance(record, Unchecked) and record.key == UNWATCHED and not was_unwatched:
            self.say(f"the script is not watched: {record.text}", "warning")
        elif isinstance(record, RunEnded):
            self.summary()

    def say(self, text: str, tone: str = "") -> None:
        """The prefix, and the break in `##[`, keep a CI runner from taking a name for a command."""
        line = clean(text).replace("##[", "## [")
        if len(line) > MAX_LINE_CHARACTERS:
            line = line[:MAX_LINE_CHARACTERS] + "..."
        if self._colour and tone in _COLOURS:
            line = click.style(line, fg=_COLOURS[tone], bold=True)
        self._write_line(f"{click.style('tui:', dim=True) if self._colour else 'tui:'} {line}")

    def _say_unless_quiet(self, text: str) -> None:
        if not self.quiet:
            self.say(text)

    def gate_failed(self, result: GateResult) -> None:
        """One that fails at the end is left to the summary."""
        if not self.quiet and self.outcome.gates.end is None:
            self.say(result.line, "error")

    def wake(self) -> None:
        """End `quiet`."""
        self.quiet = False
        while self.notes:
            self.say(self.notes.pop(0), "warning")

    def show_last_output(self) -> None:
        """The traceback of a script that failed while `quiet`, which would otherwise be gone."""
        if self.outcome.end and self.outcome.end.status == "failed":
            lines = clean(self._last_output, multiline=True).rstrip().splitlines()
            for line in lines[-LAST_OUTPUT_LINES:]:
                self.say(f"| {line}")

    def summary(self) -> None:
        self.summarised = True
        end = self.outcome.end
        findings = sorted(self.outcome.findings, key=lambda finding: finding.severity != "error")
        gates = [result for result in self.outcome.gates.results if result.status != "passed"]
        doubt = findings[0].severity if findings else "warning" * self.outcome.unwatched
        if any(result.status == "failed" for result in gates):
            doubt = "error"
        tone = "" if end is None else doubt if doubt and end.status != "failed" else end.status
        self.say(headline(self.outcome), tone)
        self._list([result.line for result in gates], "gate")
        self._list([self._recap(finding) for finding in findings], "finding")
        if findings and findings[0].id not in self._told and findings[0].remedy:
            self.say(f"  {findings[0].rule}: {findings[0].remedy}")
        self._list([f"not checked: {text}" for text in self.outcome.unchecked], "note")
        kept = [capsule for capsule in self.outcome.capsules.values() if capsule.cause == "error"]
        if findings and (capsule := best_capsule(kept, findings)) and capsule.kind == "full":
            size = byte_size(capsule.size_bytes)
            self.say(f"to replay step {capsule.step} ({size}): {replay_command(capsule)}")

    def _list(self, lines: list[str], noun: str) -> None:
        for line in lines[:MAX_SUMMARY_LINES]:
            self.say(f"  {line}")
        if more := len(lines[MAX_SUMMARY_LINES:]):
            self.say(f"  and {counted(more, f'more {noun}')}: --report FILE lists all")

    def _recap(self, finding: Finding) -> str:
        repeats = f" ({finding.count:,} times)" if finding.count > 1 else ""
        told = finding.id in self._told
        return self._heading(finding) + repeats + ("" if told else f": {finding.message}")

    def _heading(self, finding: Finding) -> str:
        parts = [f"{finding.severity} {finding.rule} at step {finding.step}"]
        if finding.ranks:
            ranks = ", ".join(map(str, finding.ranks))
            parts.append(f"{'ranks' if len(finding.ranks) > 1 else 'rank'} {ranks}")
        if finding.file:
            start = self.outcome.start
            parts.append(location(finding.file, finding.line, start.cwd if start else None))
        if finding.script:
            parts.append(f"in {finding.script}")
        if finding.test:
            parts.append(f"in {finding.test}")
        return ", ".join(parts)

    def _finding(self, finding: Finding) -> None:
        state, told = (finding.severity, finding.withdrawn), self._told.get(finding.id)
        if state == told or (told is None and len(self._told) >= MAX_FULL_FINDINGS):
            return
        self._told[finding.id] = state
        if finding.withdrawn:
            self.say(f"withdrawn, as later steps disproved it: {self._heading(finding)}")
            return
        self.say(self._heading(finding), finding.severity)
        lines = [finding.message, samples_line(finding), *finding.evidence, finding.remedy]
        for line in filter(None, lines):
            self.say(f"  {line}")


def _capsule_line(capsule: Capsule) -> str:
    step = f"step {capsule.step}" + f" of rank {capsule.rank}" * bool(capsule.rank)
    why = f" ({capsule.why_not})" if capsule.why_not else ""
    if capsule.kind is None:
        return f"no capsule of {step}{why}"
    what = step if capsule.kind == "full" else f"the batch of {step}"
    return f"kept {what}{why} in a capsule of {byte_size(capsule.size_bytes)}: {capsule.path}"


def headline(outcome: Outcome) -> str:
    """The first line of the summary."""
    end, counts = outcome.end, Counter(finding.severity for finding in outcome.findings)
    tally = [counted(count, noun) for noun, count in sorted(counts.items())]
    verdict = ", ".join(
        [*(tally or [outcome.without_findings]), *gate_tally(outcome.gates.results)]
    )
    if end is None:
        return f"the run's end is not known; {verdict} so far"
    work = [counted(end.optimizer_steps, "optimizer step"), counted(end.backward_calls, "backward")]
    parts = [*work, verdict] if end.optimizer_steps or end.backward_calls else [verdict]
    return f"{ending(end)} after {duration(end.duration_s)}: {', '.join(parts)}"


def gate_tally(results: list[GateResult]) -> list[str]:
    counts = Counter(result.verdict for result in results)
    return [f"{counted(count, 'gate')} {verdict}" for verdict, count in sorted(counts.items())]


def ending(end: RunEnded) -> str:
    details = [end.message] if end.message else []
    if end.signal and (end.status, end.signal) != ("stopped", "SIGINT"):
        memory = end.signal == "SIGKILL" and end.status == "failed"
        details.append(f"killed by {end.signal}{', perhaps for want of memory' * memory}")
    elif end.exit_code:
        details.append(f"exit status {end.exit_code}")
    text = "; ".join(details)
    if text.startswith(end.status):  # "stopped by the user"
        return text
    return f"{end.status} ({text})" if text else end.status
