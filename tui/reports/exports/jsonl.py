"""The lines that `--format jsonl` would have printed."""

from typing import BinaryIO

from ..jsonl import JsonLines
from . import Read


def export(read: Read, file: BinaryIO) -> None:
    lines = JsonLines(lambda text: file.write(text.encode()))
    for record in read():
        lines(record)
    lines.finish()
