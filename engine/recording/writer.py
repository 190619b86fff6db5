"""Turns records into the bytes of a recording."""

import zlib
from collections.abc import Callable
from dataclasses import replace

from msgspec import msgpack

from ..records.base import Columnar, Record
from ..records.codec import encode
from ..records.inspection import Answer
from ..records.loop import Params
from ..records.run import Finding, Output, RunEnded, Unchecked
from ..records.starts import ProcessStart
from .format import ENTRY, MAX_RECORD_BYTES, PREAMBLE, EntryKind, FrameKind, Origin, frame
from .summaries import Digest, Summariser
from .thinning import Thinner, without_columns

FRAME_TARGET_BYTES = 256 * 2**10
# A segment is what must be read to show one past step exactly: some 40 ms of work.
SEGMENT_ENTRIES = 2_048
SEGMENT_BYTES = 4 * 2**20


class Writer:
    """Nothing reaches `write` but whole frames."""

    def __init__(self, write: Callable[[bytes], object], origin: Origin) -> None:
        self._write = write
        self._offset = 0
        self._thinner = Thinner()
        self._summariser = Summariser()
        self._pending = bytearray()
        self._emit(PREAMBLE + frame(FrameKind.ORIGIN, msgpack.encode(origin)))
        self._begin_segment()

    def add(self, record: Record) -> None:
        if isinstance(record, Answer | ProcessStart):
            return
        missed: list[Columnar] = []
        if isinstance(record, Columnar):
            if record.params and not self._thinner.keeps(record):
                record = without_columns(record)
        elif isinstance(record, Finding):
            missed = self._thinner.around_finding(record.id, record.step)
        elif isinstance(record, RunEnded):
            missed = self._thinner.around_end()
        for whole in missed:
            self._add(EntryKind.DETAIL, whole)
        self._add(EntryKind.RECORD, record)

    def _add(self, kind: EntryKind, record: Record) -> None:
        body = encode(record)
        if len(body) > MAX_RECORD_BYTES:
            for smaller in _smaller(record) if kind == EntryKind.RECORD else ():
                self._add(kind, smaller)
            return
        if self._entries >= SEGMENT_ENTRIES or self._segment_bytes >= SEGMENT_BYTES:
            self.flush()
            self._emit(self._summariser.frames(self._digest, self._offset))
            self._begin_segment()
        self._digest.add_record(record, self._entries, charted=kind == EntryKind.RECORD)
        self._entries += 1
        self._segment_bytes += len(body)
        self._pending += ENTRY.pack(kind, len(body))
        self._pending += body
        if len(self._pending) >= FRAME_TARGET_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            payload = self._stream.compress(self._pending) + self._stream.flush(zlib.Z_SYNC_FLUSH)
            self._pending.clear()
            begins = self._offset == self._digest.start
            self._emit(frame(FrameKind.SEGMENT if begins else FrameKind.MORE, payload))

    def _begin_segment(self) -> None:
        self._stream = zlib.compressobj(1)
        self._digest = Digest(0, self._offset)
        self._entries = self._segment_bytes = 0

    def _emit(self, data: bytes) -> None:
        self._write(data)
        self._offset += len(data)


def _smaller(record: Record) -> list[Record]:
    """What stands in for a record past the size limit."""
    if isinstance(record, Params) and (half := len(record.params) // 2):
        return [replace(record, params=p) for p in (record.params[:half], record.params[half:])]
    if isinstance(record, Output):
        half = len(record.text) // 2
        return [replace(record, text=text) for text in (record.text[:half], record.text[half:])]
    if isinstance(record, Columnar) and record.params:
        return [without_columns(record)]
    tag = record.TAG
    text = f"recording: a {tag} record over {MAX_RECORD_BYTES >> 20} MiB was left out"
    return [Unchecked(key=f"oversized {tag}", text=text)]
