"""`tui open`: a recorded run in the dashboard, or its log again."""

import sys
import time
from pathlib import Path

import click

from engine.history import History
from engine.recording import Recording
from engine.recording.folders import run_with_id, runs_in
from engine.records.run import Output, RunEnded

from ..config import load_config, parse_gates
from ..reports.gates import Gates
from ..reports.text import TextLog, wants_colour
from ..text import clean
from .errors import Refusal
from .preflight import on_terminal, working_folder
from .recording_errors import refusing, tell_notices

PATIENCE_S = 5.0  # for a job that was started just before `--follow`
POLL_S = 0.1
MAX_LINE_CHARACTERS = 65_536


@click.command()
@click.argument("path", required=False, type=Path, metavar="[RECORDING|ID]")
@click.option("--follow", is_flag=True, help="Keep up with a job that is still running.")
@click.option(
    "--headless", is_flag=True, help="Log lines, no dashboard. Implied without a terminal."
)
@click.option("--step", type=int, metavar="N", help="Open the dashboard at step N.")
@click.option(
    "--fail-when",
    metavar="CONDITION",
    multiple=True,
    help="Exit with 1 if it ever holds. Headless.",
)
@click.option(
    "--expect",
    metavar="CONDITION",
    multiple=True,
    help="Exit with 1 unless it holds at the end. Headless.",
)
def command(
    path: Path | None,
    follow: bool,
    headless: bool,
    step: int | None,
    fail_when: tuple[str, ...],
    expect: tuple[str, ...],
) -> None:
    """Look at a recorded run: a file, the latest run in a folder, or by default the latest of all.

    An id from `tui ls` will do too. The files of one job, one for each launcher, are merged.
    """
    gates = parse_gates({"fail-when": fail_when, "expect": expect})
    headless = headless or bool(gates) or not on_terminal()
    with refusing():
        if follow and path and not run_with_id(str(path)):
            _await_first_bytes(path)
        recording = Recording(path)
        if headless:
            config = load_config(working_folder())
            notes = [config.warning] if config.warning else []
            if step is not None:
                _check_step(recording.again().load(), step)
                notes.append("--step places the dashboard's cursor, so headless it does nothing")
            status = _replay(recording, follow, Gates([*config.gates, *gates]), notes)
        else:
            history = recording.load(follow)
    if headless:
        sys.exit(status)

    from ..dashboard import show

    try:
        if step is not None:
            _check_step(history, step)
        show(history, at_step=step)
    finally:
        recording.stop.set()


def _check_step(history: History, step: int) -> None:
    states = [history.state(rank) for rank in history.ranks()]
    spans = [(state.first_step or 0, state.step) for state in states if state.step is not None]
    if not spans:
        raise Refusal(f"--step {step}: the recording holds no training")
    first, last = min(first for first, _ in spans), max(last for _, last in spans)
    if not first <= step <= last:
        held = f"only step {last}" if first == last else f"steps {first} to {last}"
        raise Refusal(f"--step {step}: the recording has {held}")


def _await_first_bytes(path: Path) -> None:
    """An empty folder is watched for as long as it takes. A missing path may be a typing slip."""
    deadline = time.monotonic() + PATIENCE_S
    while not (path.is_dir() or (path.exists() and path.stat().st_size)):
        if time.monotonic() > deadline:
            return
        time.sleep(POLL_S)
    if path.is_dir() and not runs_in(path, strict=True):
        click.echo(f"tui: waiting for a recording in {clean(str(path))}", err=True)
        while not runs_in(path, strict=True):
            time.sleep(POLL_S)


def _replay(recording: Recording, follow: bool, gates: Gates, notes: list[str]) -> int:
    """Prints what a headless run printed, with the script's text cleaned. Returns its status."""
    colour = wants_colour(sys.stderr.isatty())
    log = TextLog(lambda line: _print(line, "stderr"), colour=colour, gates=gates)
    log.notes, gates.on_failure = notes, log.gate_failed
    unfinished: dict[tuple[int, str], str] = {}

    def finish_lines() -> None:
        for (_, stream), text in unfinished.items():
            _print(clean(text, multiline=True), stream)
        unfinished.clear()

    recording.verify()
    for record in recording.records(follow):
        if isinstance(record, Output):
            writer = record.rank, record.stream
            lines, newline, rest = (unfinished.pop(writer, "") + record.text).rpartition("\n")
            if newline:
                _print(clean(lines, multiline=True), record.stream)
            if rest:
                unfinished[writer] = rest[-MAX_LINE_CHARACTERS:]
        elif isinstance(record, RunEnded):
            finish_lines()
        gates(record)
        log(record)
    finish_lines()
    if log.outcome.end is None:
        log.summary()
    tell_notices(recording)
    return log.outcome.exit_status("error", complete=recording.is_whole())


def _print(text: str, stream: str) -> None:
    file = sys.stdout if stream == "stdout" else sys.stderr
    file.buffer.write(text.encode(file.encoding, "backslashreplace") + b"\n")
    file.buffer.flush()
