"""Makes text from a user's program safe to show, and writes numbers the same way in every view."""

import math
import os
import re
from collections.abc import Sequence

MISSING = "–"
TAB_COLUMNS = 4
_ESCAPE_SEQUENCE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours and cursor moves
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # titles, links and the clipboard
    r"|\x1b[()][0-9A-Za-z]|\x1b[78=>M]"
)
# Controls, bidi marks, line separators, lone surrogates, and the two characters that XML forbids.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def clean(text: str, *, multiline: bool = False) -> str:
    """Drops terminal escape sequences, and spells out other unsafe characters, as in `\\x07`.

    The result is one line. With `multiline`, line breaks stay, and a line that is redrawn with
    `\\r` shows its last state. Brackets are untouched: never pass the result on as markup.
    """
    if text.isprintable():
        return text
    text = _ESCAPE_SEQUENCE.sub("", text)
    if not multiline:
        return _spelt_out(text)
    last_states = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return "\n".join(map(_spelt_out, last_states))


def _spelt_out(line: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], line.expandtabs(TAB_COLUMNS))


def number(value: float | None, digits: int = 3, *, estimated: bool = False) -> str:
    """Such as 0.0412, 212, 4.1e-3, ~0.83 (an estimate), 0, NaN, -Inf, or a dash if missing."""
    if value is None:
        return MISSING
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
    if value == 0:
        text = "0"
    elif 0.01 <= abs(value) < 100_000:
        text = f"{value:.{max(digits, len(str(round(abs(value)))))}g}"
    else:
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        text = f"{float(mantissa):.{digits}g}e{int(exponent)}"
    return f"~{text}" if estimated else text


def clipped_from(before: float | None, after: float | None) -> str | None:
    """The norm before a clip, or None unless the clip has visibly changed it."""
    is_changed = before is not None and after is not None and number(before) != number(after)
    return number(before) if is_changed else None


def byte_size(size_bytes: float | None, digits: int = 3) -> str:
    """Such as 512 B, 416 KiB or 1.25 GiB."""
    if size_bytes is None:
        return MISSING
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size_bytes) < 1024:
            return f"{number(size_bytes, digits)} {unit}"
        size_bytes /= 1024
    return f"{number(size_bytes, digits)} TiB"


def duration(seconds: float | None) -> str:
    """Such as 4.7 ms, 12.3 s, 4m 05s or 3h 20m."""
    if seconds is None or not math.isfinite(seconds):
        return MISSING
    if seconds < 1:
        return f"{number(seconds * 1000, 2)} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest_s = divmod(round(seconds), 60)
    return f"{minutes}m {rest_s:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"


def counted(count: int, noun: str) -> str:
    """Such as "1 error" or "1,200 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shared_length(texts: Sequence[str]) -> int:
    """Of the start that they all have in common."""
    differing = (at for at, letters in enumerate(zip(*texts, strict=False)) if len({*letters}) > 1)
    return next(differing, min(map(len, texts)))


def location(file: str, line: int | None = None, cwd: str | None = None) -> str:
    """Such as "models/net.py:58": relative to `cwd` if the file lies under it, and cleaned."""
    if cwd:
        file = file.removeprefix(cwd.rstrip(os.sep) + os.sep)
    return clean(file if line is None else f"{file}:{line}")
