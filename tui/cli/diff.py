"""`tui diff`: where two recorded runs part, and why."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from engine.recording import Recording
from engine.recording.comparison import ATOL, RTOL, Comparison

from ..reports.difference import LABELS, headline, lines, report_fields
from ..reports.outcome import INCOMPLETE
from ..text import clean
from .errors import Refusal
from .preflight import check_outputs, on_terminal
from .recording_errors import refusing, tell_notices


@click.command()
@click.argument("a", type=Path)
@click.argument("b", type=Path)
@click.option("--rtol", default=RTOL, metavar="X", help=f"Relative tolerance ({RTOL:g}).")
@click.option("--atol", default=ATOL, metavar="X", help=f"Absolute tolerance ({ATOL:g}).")
@click.option("--report", metavar="FILE", help="Write the step, the cause and the rest as JSON.")
@click.option("--headless", is_flag=True, help="Only print. Implied without a terminal.")
def command(a: Path, b: Path, rtol: float, atol: float, report: str | None, headless: bool) -> None:
    """Name the first step and the first thing that differs between two runs, and overlay them.

    Exits with 0 if they are the same within the tolerance, with 1 if they differ, and with 3 if
    they are the same but one has no end or lacks a rank, or the report could not be written.
    """
    if not (rtol >= 0 and atol >= 0):
        raise Refusal("--rtol and --atol must be zero or more")
    tolerance = f"rtol {rtol:g}, atol {atol:g}"
    with refusing():
        recordings = Recording(a), Recording(b)
        _check_report(report, recordings)
        for recording in recordings:
            recording.verify()
        found = Comparison(recordings[0].records(), recordings[1].records(), rtol, atol).read()
        if found.parting is None and found.last_shared_step is None:
            raise Refusal("neither recording holds a backward or a step to compare")
        for label, path in zip(LABELS, (a, b), strict=True):
            click.echo(f"{label}: {clean(str(path))}")
        for line in lines(found, tolerance):
            click.echo(clean(line).replace("##[", "## ["))
        ended = [each for side, each in enumerate(recordings) if found.read_to_the_end(side)]
        for recording in ended:
            tell_notices(recording)
        is_whole = all(recording.is_whole() for recording in ended)
        is_written = report is None or _write(report, report_fields(found, tolerance, is_whole))
        histories = [] if headless or not on_terminal() else [Recording(p).load() for p in (a, b)]
    if histories:
        from ..dashboard import show

        step = found.parting.cause.step if found.parting else None
        notice = clean(headline(found, tolerance))
        show(histories[0], overlay=histories[1], labels=LABELS, at_step=step, notice=notice)
    sys.exit(1 if found.parting else 0 if is_whole and is_written else INCOMPLETE)


def _check_report(report: str | None, recordings: tuple[Recording, Recording]) -> None:
    if report is not None and os.path.exists(report):
        if any(path.samefile(report) for recording in recordings for path in recording.paths):
            raise Refusal(f"--report {report} would overwrite a recording that is being compared")
    check_outputs({"--report": report}, [])


def _write(report: str, fields: dict[str, Any]) -> bool:
    try:
        Path(report).write_text(json.dumps(fields, indent=2, allow_nan=False) + "\n", "utf-8")
    except OSError as error:
        click.echo(clean(f"tui: cannot write the report {report}: {error.strerror}"), err=True)
        return False
    return True
