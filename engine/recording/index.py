"""Finds things in a recording through its summaries."""

import itertools
import zlib
from collections.abc import Iterable, Iterator

from .file import Cursor, Entry, RecordingFile, is_frame_head
from .format import FRAME_BYTES, MARK, PREAMBLE, FrameKind, Span, Summary

SEARCH_WINDOW_BYTES = 2**18
SEARCH_BYTES = 32 * 2**20  # several times the largest segment
MAX_SPANS = 256  # honest summaries list at most 15 for each level
MAX_LEVEL = 16
OUTPUT_BYTES = 2**20  # about what a history keeps
_OUTPUT_TAG = b"\xa4type\xa6output"  # spares decoding the other records


class Index:
    def __init__(self, file: RecordingFile) -> None:
        self.file = file
        self._size = -1
        self._cover: list[Span] = []
        self._parts: dict[int, list[Span]] = {}

    def cover(self) -> list[Span]:
        """The fewest summaries that cover all finished segments, in order."""
        size = self.file.size
        if size != self._size:
            last = self._last_summary(size)
            self._size, self._cover = size, [*last.earlier, last.span] if last else []
        return list(self._cover)

    def _last_summary(self, size: int) -> Summary | None:
        sign = MARK + bytes([FrameKind.SUMMARY])
        for end in range(size, max(0, size - SEARCH_BYTES), -SEARCH_WINDOW_BYTES):
            start = max(0, end - SEARCH_WINDOW_BYTES)
            window = self.file.read(start, end - start + FRAME_BYTES)
            at = len(window)
            while (at := window.rfind(sign, 0, at)) >= 0:
                if is_frame_head(window[at : at + FRAME_BYTES]):
                    frame = self.file.frame_at(start + at)
                    if frame and frame.whole:
                        return self.summary(start + at)
        return None

    def summary(self, offset: int) -> Summary:
        file = self.file
        frame = file.frame_at(offset)
        if not (frame and frame.whole and frame.kind == FrameKind.SUMMARY):
            raise file.damaged(offset, "a summary is missing")
        data = file.inflate(zlib.decompressobj(), frame.payload, offset)
        summary = file.parse(data, Summary, offset)
        span = summary.span
        # Spans that are ordered and nested can neither form a loop nor be read twice.
        if not (
            span.offset == offset
            and 0 <= span.level <= MAX_LEVEL
            and bool(summary.parts) == bool(span.level)
            and all(part.level == span.level - 1 for part in summary.parts)
            and _ordered([*summary.earlier, span], len(PREAMBLE), offset + 1)
            and _ordered(summary.parts, span.start, offset)
            and all(span.start <= segment < offset for segment, _ in summary.landmarks)
            and all(span.start <= segment < offset for segment in summary.printing)
        ):
            raise file.damaged(offset, "a summary contradicts itself")
        return summary

    def checked_summary(self, span: Span) -> Summary:
        summary = self.summary(span.offset)
        if summary.span != span:
            raise self.file.damaged(span.offset, "two summaries contradict each other")
        return summary

    def parts(self, span: Span) -> list[Span]:
        if span.offset not in self._parts:
            if len(self._parts) >= MAX_SPANS:
                self._parts.clear()
            self._parts[span.offset] = self.checked_summary(span).parts
        return self._parts[span.offset]

    def without_tail(self, segments: int) -> tuple[list[Span], int]:
        """The summaries of all but the last `segments` finished ones, and where those begin."""
        spans = self.cover()
        start = len(PREAMBLE)
        while spans and segments:
            span = spans.pop()
            if span.level:
                spans += self.parts(span)
            else:
                segments, start = segments - 1, span.start
        return spans, start if spans else len(PREAMBLE)

    def segments(self, first: int, last: int, spans: list[Span] | None = None) -> Iterator[int]:
        """The offsets of the finished segments that touch these steps."""
        for span in self.cover() if spans is None else spans:
            if max(span.first_step, first) <= min(span.last_step, last):
                yield from (
                    self.segments(first, last, self.parts(span)) if span.level else [span.start]
                )

    def landmarks(self, places: Iterable[tuple[int, int]]) -> Iterator[Entry]:
        for segment, group in itertools.groupby(sorted(places), key=lambda place: place[0]):
            wanted = {index for _, index in group}
            entries = Cursor(self.file, segment).entries(one_segment=True)
            for index, entry in zip(range(max(wanted) + 1), entries, strict=False):
                if index in wanted:
                    yield entry

    def last_output(self, segments: list[int], limit: int) -> list[Entry]:
        """The entries that may be output, from the last `limit` of these segments."""
        found: list[Entry] = []
        size = 0
        for segment in segments[: -limit - 1 : -1]:
            entries = Cursor(self.file, segment).entries(one_segment=True)
            printed = [entry for entry in entries if _OUTPUT_TAG in entry.body[:16]]
            found[:0] = printed
            size += sum(len(entry.body) for entry in printed)
            if size > OUTPUT_BYTES:
                break
        return found


def _ordered(spans: list[Span], start: int, end: int) -> bool:
    edges = [start - 1, *(edge for span in spans for edge in (span.start, span.offset)), end]
    return len(spans) <= MAX_SPANS and all(a < b for a, b in itertools.pairwise(edges))
