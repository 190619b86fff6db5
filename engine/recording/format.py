"""Format 1 of a recording, which every later release must open. See docs/recording-format.md.

A signature and a version are followed by frames. The frames of a segment continue one deflate
stream of entries, and each entry is one record in msgpack. Summaries stand between segments; they
only speed up opening, and a reader that skips them misses nothing.
"""

import enum
import struct
import zlib

from msgspec import Struct

SIGNATURE = b"\x89torch-tui\r\n\x1a\n"  # the line ends show a transfer in text mode
VERSION = 1
PREAMBLE = SIGNATURE + VERSION.to_bytes(2, "little")
SUFFIX = ".tui"

MARK = b"\xc1tui"
FRAME_FIELDS = struct.Struct("<4sBII")  # mark, kind, the payload's length and its CRC-32
FRAME_BYTES = FRAME_FIELDS.size + 4  # then their own CRC-32, which tells damage from a cut
ENTRY = struct.Struct("<BI")  # kind, length

MAX_RECORD_BYTES = 4 * 2**20
MAX_FRAME_BYTES = 8 * 2**20  # compressed or not
MAX_SEGMENT_BYTES = 16 * 2**20  # inflated


class FrameKind(enum.IntEnum):
    ORIGIN = 1
    SEGMENT = 2  # begins a deflate stream
    MORE = 3  # continues it
    SUMMARY = 4


class EntryKind(enum.IntEnum):
    RECORD = 1
    DETAIL = 2  # a record that was written without its columns, again and in full


class RecordingError(Exception):
    """Says in one line why a recording cannot be read or made."""


class Origin(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Who wrote the file. It is the first frame."""

    created_at: float = 0.0  # Unix time
    host: int = 0  # the CRC-32 of its name
    prunable: bool = False  # the user did not choose its place
    job: str = ""  # the same for all launchers of one job; empty without a launcher
    rank: int = 0  # that the launcher gave
    world_size: int = 1


class Span(Struct, frozen=True, array_like=True):
    """A summary's place in the file, and what it covers."""

    offset: int
    level: int  # 0 covers one segment; the others cover summaries of the level below
    start: int  # the offset of its first segment
    first_step: int
    last_step: int  # less than `first_step` if it covers no step


class SeriesRows(Struct, frozen=True, array_like=True):
    metric: str
    rank: int
    track: int | None
    name: str
    rows: bytes  # nine little-endian doubles a bucket, as in `history.buckets`


class Summary(Struct, frozen=True, kw_only=True):
    span: Span
    earlier: list[Span]  # together they cover all that comes before `span.start`
    parts: list[Span]  # of the level below
    series: list[SeriesRows]
    landmarks: list[tuple[int, int]]  # entries worth reading, by segment offset and index
    printing: list[int] = []  # the offsets of the last segments that hold output


def frame(kind: int, payload: bytes) -> bytes:
    fields = FRAME_FIELDS.pack(MARK, kind, len(payload), zlib.crc32(payload))
    return fields + zlib.crc32(fields).to_bytes(4, "little") + payload
