"""`tui ls`: the runs in the state folder."""

import json
import shlex
import shutil
import sys
import time

import click
import msgspec

from engine.recording.cards import Card, list_runs

from ..reports.jsonl import plain
from ..text import MISSING, clean, counted
from .recording_errors import refusing

MIN_SCRIPT_CELLS = 16
PRIVATE_FIELDS = ("socket", "updated_at")


@click.command()
@click.option("--format", "form", type=click.Choice(["text", "jsonl"]), default="text")
def command(form: str) -> None:
    """List runs, the live ones first. `tui attach` and `tui open` take their ids."""
    with refusing():
        cards = list_runs()
        for line in map(_json_line, cards) if form == "jsonl" else _table(cards):
            sys.stdout.buffer.write(line.encode(sys.stdout.encoding, "backslashreplace") + b"\n")
    if not cards:
        click.echo("tui: there are no runs yet. `tui run` makes one.", err=True)


def _json_line(card: Card) -> str:
    fields = msgspec.structs.asdict(card) | {"live": card.is_live}
    return json.dumps(plain({name: fields[name] for name in fields if name not in PRIVATE_FIELDS}))


def _table(cards: list[Card]) -> list[str]:
    if not cards:
        return []
    columns = {
        "ID": [card.id for card in cards],
        "STATE": [card.state for card in cards],
        "STEP": [MISSING if card.step is None else str(card.step) for card in cards],
        "FINDINGS": [_findings(card) for card in cards],
        "STARTED": [_date(card.started_at) for card in cards],
        "HOST": [card.host or MISSING for card in cards],
        "SCRIPT": [shlex.join(card.argv) for card in cards],
    }
    if all(card.is_here or not card.host for card in cards):
        del columns["HOST"]
    *cells, scripts = ([title, *map(clean, texts)] for title, texts in columns.items())
    widths = [max(map(len, column)) for column in cells]
    if sys.stdout.isatty():
        room = shutil.get_terminal_size().columns - sum(widths) - 2 * len(widths)
        scripts = [_cut(script, max(room, MIN_SCRIPT_CELLS)) for script in scripts]
    rows = zip(*cells, strict=True)
    return [
        "  ".join([*map(str.ljust, row, widths), script])
        for row, script in zip(rows, scripts, strict=True)
    ]


def _findings(card: Card) -> str:
    if card.errors is None:
        return "?"
    counts = {"error": card.errors, "warning": card.warnings}
    return ", ".join(counted(count, noun) for noun, count in counts.items() if count) or "none"


def _date(seconds: float) -> str:
    try:
        return time.strftime("%m-%d %H:%M", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):
        return MISSING


def _cut(script: str, cells: int) -> str:
    """The file's name says more than its folders do."""
    if len(script) > cells:
        first, space, rest = script.partition(" ")
        script = first.rpartition("/")[2] + space + rest
    return script if len(script) <= cells else script[: cells - 1] + "…"
