"""The lines that `--format jsonl` would have printed."""

from typing import BinaryIO

from ..jsonl import JsonLines
from . import Run


def export(run: Run, file: BinaryIO) -> None:
    lines = JsonLines(lambda text: file.write(text.encode()))
    for record in run.records():
        lines(record)
    lines.finish()
