"""Wires a live run to its views and reports, and sees it to its end."""

from dataclasses import dataclass
from pathlib import Path

from engine.runner.console import Console
from engine.runner.live import LiveRun
from engine.runner.pipeline import Sink
from engine.runner.plan import RunPlan
from engine.runner.streams import Streams

from ..reports.jsonl import JsonLines
from ..reports.report import Report
from ..reports.text import TextLog


@dataclass(frozen=True, kw_only=True)
class Outputs:
    fail_on: str
    format: str | None
    every: int | None
    report: str | None
    junit: str | None
    record: str | None
    force: bool


class Supervisor:
    def __init__(self, plan: RunPlan, outputs: Outputs, notes: list[str]) -> None:
        self._plan, self._outputs = plan, outputs

    def run(self) -> int:
        from dataclasses import replace

        console, outputs = Console(), self._outputs
        jsonl = outputs.format == "jsonl"
        log = TextLog(console.err.write_line, 0 if jsonl else outputs.every)
        sinks: list[Sink] = [log]
        if jsonl:
            sinks.append(JsonLines(lambda text: console.out.write(text.encode())))
        if outputs.report:
            sinks.append(Report(Path(outputs.report), log.say))
        streams = Streams.captured(console) if jsonl else Streams.passed_through(console)
        run = LiveRun(replace(self._plan, first_go=None), sinks, streams, console)
        run.start()
        try:
            run.wait()
        except KeyboardInterrupt:
            run.interrupt()
            run.wait()
        console.flush()
        return log.outcome.exit_status(outputs.fail_on)
