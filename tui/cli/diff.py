"""`tui diff`: where two recorded runs part."""

import sys
from pathlib import Path

import click

from engine.recording import Recording
from engine.recording.comparison import ATOL, RTOL, Comparison, Difference, Parting

from ..reports.outcome import INCOMPLETE
from ..text import clean, counted, number
from .errors import Refusal
from .preflight import on_terminal
from .recording_errors import refusing, tell_notices

LABELS = ("A", "B")
DIGITS = (4, 7, 10, 17)  # the fewest that tell the two values apart
_KINDS = {
    "step": "an optimizer step",
    "backward": "a backward",
    "skipped_step": "a skipped step",
    "manual_update": "a manual update",
}


@click.command()
@click.argument("a", type=Path)
@click.argument("b", type=Path)
@click.option("--rtol", default=RTOL, metavar="X", help=f"Relative tolerance ({RTOL:g}).")
@click.option("--atol", default=ATOL, metavar="X", help=f"Absolute tolerance ({ATOL:g}).")
@click.option("--headless", is_flag=True, help="Only print. Implied without a terminal.")
def command(a: Path, b: Path, rtol: float, atol: float, headless: bool) -> None:
    """Name the first step and parameter at which two runs part, and overlay them.

    Exits with 0 if they are the same within the tolerance, with 1 if they differ, and with 3 if
    they are the same but one has no end or lacks a rank.
    """
    if not (rtol >= 0 and atol >= 0):
        raise Refusal("--rtol and --atol must be zero or more")
    with refusing():
        recordings = Recording(a), Recording(b)
        for recording in recordings:
            recording.verify()
        found = Comparison(recordings[0].records(), recordings[1].records(), rtol, atol).read()
        if found.parting is None and found.last_shared_step is None:
            raise Refusal("neither recording holds a backward or a step to compare")
        lines = [clean(line) for line in _verdict(found, f"rtol {rtol:g}, atol {atol:g}")]
        for label, path in zip(LABELS, (a, b), strict=True):
            click.echo(f"{label}: {clean(str(path))}")
        click.echo("\n".join(line.replace("##[", "## [") for line in lines))
        for side, recording in enumerate(recordings):
            if found.read_to_the_end(side):
                tell_notices(recording)
        histories = [] if headless or not on_terminal() else [Recording(p).load() for p in (a, b)]
    if histories:
        from ..dashboard import show

        step = found.parting.step if found.parting else None
        show(histories[0], overlay=histories[1], labels=LABELS, at_step=step, notice=lines[0])
    whole = all(recording.is_whole() for recording in recordings)
    sys.exit(1 if found.parting else 0 if whole else INCOMPLETE)


def _verdict(found: Comparison, tolerance: str) -> list[str]:
    parting = found.parting
    if parting is None:
        return [f"The runs are the same through step {found.last_shared_step} ({tolerance})."]
    where = f"step {parting.step}" + (f" on rank {parting.rank}" if parting.rank else "")
    if parting.only_in is not None:
        return [f"The runs part at {where}: {_lack(found, parting, parting.only_in)}."]
    exact = parting.parameter_step == parting.step
    first = parting.parameter if exact else parting.totals[0].quantity
    lines = [f"The runs part at {where}, in {first} ({tolerance})."]
    track = f" of {parting.track}" if parting.track else ""
    lines += [f"  {total.quantity}{track}: {_values(total)}" for total in parting.totals]
    if difference := parting.parameter_difference:
        if not exact:
            lines.append(f"  no parameter is seen to differ until step {parting.parameter_step}")
        lines.append(f"  {difference.quantity} of {parting.parameter}: {_values(difference)}")
        if parting.parameters > 1:
            lines[-1] += f" (the furthest apart of {counted(parting.parameters, 'parameter')})"
    return lines


def _lack(found: Comparison, parting: Parting, side: int) -> str:
    has, lacks = LABELS[side], LABELS[1 - side]
    last = found.last_step(1 - side)
    if last is None:
        return f"{lacks} holds no training"
    if last < parting.step:
        return f"they are the same until {lacks} ends, after step {last}, and {has} goes on"
    track = f" of {parting.track}" if parting.track else ""
    return f"only {has} has {_KINDS[parting.kind]}{track} there"


def _values(difference: Difference) -> str:
    _, a, b = difference
    digits = next((n for n in DIGITS if number(a, n) != number(b, n)), DIGITS[-1])
    return f"{number(a, digits)} in {LABELS[0]}, {number(b, digits)} in {LABELS[1]}"
