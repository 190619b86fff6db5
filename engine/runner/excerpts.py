"""Cuts source files down to the lines around findings and pauses, with their secrets removed."""

import itertools
import os
import stat
import tokenize

from ..records.run import Source
from .redaction import Redactor

CONTEXT_LINES = 10  # on each side of a line: what the Source pane shows without scrolling
MAX_SOURCE_BYTES = 2**20
MAX_SOURCES = 200


class Excerpts:
    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._texts: dict[str, str | None] = {}  # None: it could not be read
        self._kept: dict[str, set[int]] = {}

    def offer(self, source: Source) -> None:
        """Takes a file's text from a probe, which has it even where there is no file to read."""
        if self._has_room_for(source.file):
            self._texts[source.file] = self._redactor.text(source.text)

    def around(self, file: str, line: int) -> tuple[Source, Source] | None:
        """The file's excerpt with this line's surroundings added, and the whole file.

        None if that adds nothing. Lines keep their numbers, since those left out are blank.
        """
        if self._has_room_for(file):
            read = read_source(file)
            self._texts[file] = read and self._redactor.text(read)
        if not (text := self._texts.get(file)):
            return None
        lines = text.removesuffix("\n").split("\n")
        wanted = set(range(max(line - CONTEXT_LINES, 1), min(line + CONTEXT_LINES, len(lines)) + 1))
        kept = self._kept.setdefault(file, set())
        if wanted <= kept:
            return None
        kept |= wanted
        name = self._redactor.text(file)
        return Source(file=name, text=_excerpt(lines, kept)), Source(file=name, text=text)

    def _has_room_for(self, file: str) -> bool:
        return file not in self._texts and len(self._texts) < MAX_SOURCES


def _excerpt(lines: list[str], kept: set[int]) -> str:
    shown: list[str] = []
    for is_kept, run in itertools.groupby(range(1, len(lines) + 1), kept.__contains__):
        numbers = list(run)
        if is_kept:
            shown += lines[numbers[0] - 1 : numbers[-1]]
        else:
            gap = [""] * len(numbers)
            gap[0] = gap[-1] = f"# Lines {numbers[0]} to {numbers[-1]} were not recorded."
            shown += gap
    return "\n".join(shown) + "\n"


def read_source(file: str) -> str | None:
    try:
        info = os.stat(file)
        if not stat.S_ISREG(info.st_mode) or info.st_size > MAX_SOURCE_BYTES:
            return None
        with tokenize.open(file) as source:
            return source.read()
    except (OSError, SyntaxError, ValueError):
        return None
