"""The log and the reports that `tui run` was asked for, as the sinks of one run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from engine.records.base import Record
from engine.runner.console import Console
from engine.runner.pipeline import Sink
from engine.runner.streams import Streams

from ..reports.gates import Gate, Gates
from ..reports.jsonl import JsonLines
from ..reports.report import Report
from ..reports.text import TextLog, wants_colour


@dataclass(frozen=True, kw_only=True)
class Outputs:
    fail_on: str
    gates: tuple[Gate, ...]
    fail_fast: bool
    notify: str | None
    format: str | None
    every: int | None
    report: str | None
    junit: str | None
    record: str | None
    force: bool


class _Document(Protocol):
    failed: bool

    def __call__(self, record: Record) -> None: ...


class Reports:
    def __init__(
        self,
        outputs: Outputs,
        console: Console,
        streams: Streams,
        warn: Callable[[str], None],
        recorders: Sequence[Sink],
    ) -> None:
        out, err = console.out, console.err
        jsonl = outputs.format == "jsonl"
        colour = wants_colour(err.is_terminal)
        self.gates = gates = Gates(outputs.gates)
        self.log = TextLog(err.write_line, outputs.every or (0 if jsonl else None), colour, gates)
        gates.keepers = list(recorders)
        if jsonl:
            gates.keepers.append(JsonLines(lambda text: out.write(text.encode())))
        self._documents: list[_Document] = []
        if outputs.format == "github":
            from ..reports.github import GitHub

            github = GitHub(lambda text: out.write_line(text.removesuffix("\n")), warn, gates)
            for channel in streams.channels:
                channel.rewrite = github.mask_gate()
            self._documents.append(github)
        if outputs.junit:
            from ..reports.junit import JUnit

            self._documents.append(JUnit(Path(outputs.junit), outputs.fail_on, warn, gates))
        if outputs.report:
            self._documents.append(Report(Path(outputs.report), warn, gates))
        self.sinks: list[Sink] = [gates, self.log, *gates.keepers, *self._documents]

    @property
    def failed(self) -> bool:
        return any(document.failed for document in self._documents)
