"""One web page about a run. It has no script and loads nothing."""

import shlex
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from typing import Any, BinaryIO

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from engine.history.notes import MAX_SPIKES

from .... import text, wording
from .. import Run
from . import charts, drawing, sections

MAX_TEXT_CHARACTERS = 2_000
MAX_UNIX_TIME = 2**35  # a date that every platform can write


def export(run: Run, file: BinaryIO) -> None:
    history = run.history()
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        finalize=_safe_to_show,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    start = history.state().run
    page = environment.get_template("page.html").render(
        history=history,
        start=start,
        started=_date(start.started_at) if start else "",
        verdict=sections.verdict(history, run.recording.is_whole()),
        charts=charts.Charts(history),
        draw=drawing.draw,
        fitting=_fitting,
        max_spikes=MAX_SPIKES,
        sections=sections,
        shell=shlex.join,
        text=text,
        wording=wording,
    )
    file.write(page.encode())


def _safe_to_show(value: object) -> object:
    """Every value in the template passes through here, and is then escaped."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    shown = text.clean(value)
    return shown[:MAX_TEXT_CHARACTERS] + "…" * (len(shown) > MAX_TEXT_CHARACTERS)


def _fitting(
    items: Sequence[Any], kilobytes: int, rest: Callable[[int], str], caller: Callable[[Any], str]
) -> Markup:
    """Renders items until their room is used up, and then `rest` for the number left out."""
    parts: list[str] = []
    room_bytes = kilobytes * 1000
    for item in items:
        part = caller(item)
        room_bytes -= len(part.encode())
        if room_bytes < 0:
            parts.append(rest(len(items) - len(parts)))
            break
        parts.append(part)
    return Markup().join(parts)


def _date(unix_time: float) -> str:
    if not 0 <= unix_time < MAX_UNIX_TIME:
        return text.MISSING
    return f"{datetime.fromtimestamp(unix_time, timezone.utc):%Y-%m-%d %H:%M} UTC"
