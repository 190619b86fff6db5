"""What `tui diff` says of two runs: as text, and as the JSON of its `--report`."""

from collections.abc import Iterator
from typing import Any

from engine.recording.comparison import Cause, Comparison, Difference, Parting

from ..text import counted, number
from .jsonl import plain

VERSION = 1
LABELS = ("A", "B")
DIGITS = (4, 7, 10, 17)  # the fewest that tell the two values apart
MAX_LINES = 12  # of one list
MAX_REPORTED = 100
MAX_VALUE_CHARACTERS = 200


def headline(found: Comparison, tolerance: str) -> str:
    parting = found.parting
    if parting is None:
        return f"The runs are the same through step {found.last_shared_step} ({tolerance})."
    is_known = parting.cause.kind != "unknown"
    return _sentence(parting.cause) if is_known else _where(found, parting, tolerance)


def lines(found: Comparison, tolerance: str) -> Iterator[str]:
    yield headline(found, tolerance)
    if parting := found.parting:
        is_known = parting.cause.kind != "unknown"
        if is_known:
            yield _where(found, parting, tolerance)
        yield from _measurements(parting)
        if parting.cause.text and not is_known:
            yield _sentence(parting.cause)
    elif harmless := found.harmless():
        yield from _listed(
            "This differs, to no effect beyond the tolerance:", [_sentence(harmless)]
        )
    results = [f"{d.quantity} at step {step}: {_values(d)}" for d, step in found.results.values()]
    results.sort(key=lambda line: not line.startswith("eval_loss"))
    title = "Evaluations and logged values" if parting else "Other logged values"
    yield from _listed(f"{title} that differ, when last compared:", results)
    yield from _listed("Set-up:", [f"{each.quantity}: {_values(each)}" for each in found.setups()])


def report_fields(found: Comparison, tolerance: str, is_whole: bool) -> dict[str, Any]:
    parting = found.parting
    cause = parting.cause if parting else None
    differences = parting.differences if parting else []
    fields = {
        "version": VERSION,
        "same": parting is None,
        "whole": is_whole,
        "step": cause and cause.step,
        "cause": cause and cause.kind,
        "subject": cause and cause.subject,
        "message": headline(found, tolerance),
        "rank": parting and parting.rank,
        "parting_step": parting and parting.step,
        "differences": [
            _fields(d) | {"parameter": d.parameter} for d in differences[:MAX_REPORTED]
        ],
        "values": [_fields(each) | {"step": step} for each, step in found.results.values()],
        "setup": [_fields(each) for each in found.setups()],
    }
    return plain(fields)


def _fields(difference: Difference) -> dict[str, Any]:
    return {"name": difference.quantity, "a": difference.a, "b": difference.b}


def _sentence(cause: Cause) -> str:
    evidence = cause.evidence
    if evidence is None or evidence.quantity == "pattern":
        return f"{cause.text}."
    return f"{cause.text}: {evidence.quantity} {_values(evidence)}.".replace(":  ", ": ")


def _where(found: Comparison, parting: Parting, tolerance: str) -> str:
    where = f"step {parting.step}" + (f" on rank {parting.rank}" if parting.rank else "")
    if parting.only_in is not None:
        return f"The runs part at {where}: {_lack(found, parting, parting.only_in)}."
    named, what = _parameter(parting), parting.differences[0].quantity
    if named and named[1] == parting.step:
        what = named[0].parameter or what
    return f"The runs part at {where}, in {what} ({tolerance})."


def _parameter(parting: Parting) -> tuple[Difference, int] | None:
    """After a loss or a setting every parameter differs, so to name one would mislead."""
    is_setting = parting.cause.kind == "optimizer" and parting.cause.evidence
    is_loss = parting.differences and parting.differences[0].quantity == "loss"
    is_of_all = is_setting or is_loss or parting.cause.subject == "clipping"
    return (
        None
        if is_of_all and any(not d.parameter for d in parting.differences)
        else parting.parameter
    )


def _lack(found: Comparison, parting: Parting, side: int) -> str:
    has, lacks = LABELS[side], LABELS[1 - side]
    last = found.last_step(1 - side)
    if last is None:
        return f"{lacks} holds no training"
    if last < parting.step:
        return f"they are the same until {lacks} ends, after step {last}, and {has} goes on"
    track = f" of {parting.track}" if parting.track else ""
    return f"only {has} has {parting.what}{track} there"


def _measurements(parting: Parting) -> Iterator[str]:
    track = f" of {parting.track}" if parting.track else ""
    totals = [each for each in parting.differences if not each.parameter]
    yield from (f"  {total.quantity}{track}: {_values(total)}" for total in totals[:MAX_LINES])
    if named := _parameter(parting):
        worst, step = named
        if step != parting.step:
            yield f"  no parameter is seen to differ until step {step}"
        count = sum(d.quantity == worst.quantity for d in parting.differences if d.parameter)
        among = f" (the furthest apart of {counted(count, 'parameter')})" if count > 1 else ""
        yield f"  {worst.quantity} of {worst.parameter}: {_values(worst)}{among}"


def _listed(title: str, items: list[str]) -> Iterator[str]:
    if items:
        yield title
        yield from (f"  {item}" for item in items[:MAX_LINES])
    if rest := items[MAX_LINES:]:
        yield f"  and {len(rest):,} more, which --report lists"


def _values(difference: Difference) -> str:
    a, b = difference.a, difference.b
    if isinstance(a, str) or isinstance(b, str):
        a, b = (_shortened(text) if text else "none" for text in (a, b))
    else:
        digits = next((n for n in DIGITS if number(a, n) != number(b, n)), DIGITS[-1])
        a, b = number(a, digits), number(b, digits)
    return f"{a} in {LABELS[0]}, {b} in {LABELS[1]}"


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_VALUE_CHARACTERS else f"{text[:MAX_VALUE_CHARACTERS]}..."
