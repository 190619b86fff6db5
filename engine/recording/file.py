"""Reads a recording's frames and entries. Nothing in a file is trusted, and none of it is run."""

import fcntl
import math
import os
import socket
import stat
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from ..records import codec
from ..records.base import Record
from .format import (
    ENTRY,
    FRAME_BYTES,
    FRAME_FIELDS,
    MARK,
    MAX_FRAME_BYTES,
    MAX_RECORD_BYTES,
    MAX_SEGMENT_BYTES,
    PREAMBLE,
    SIGNATURE,
    VERSION,
    EntryKind,
    FrameKind,
    Origin,
    RecordingError,
)

T = TypeVar("T")
HEARTBEAT_S = 10.0  # where there are no locks, a writer touches its file this often
SILENCE_S = 12 * HEARTBEAT_S  # which leaves room for a file server's clock and cache
UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_ENTRY_KINDS = frozenset(EntryKind)


class Frame(NamedTuple):
    kind: int
    payload: bytes
    end: int
    whole: bool  # if not, the file ends inside it


class Entry(NamedTuple):
    kind: int
    body: bytes


def this_host() -> int:
    return zlib.crc32(os.fsencode(socket.gethostname()))


def is_recording(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE
    return False


class RecordingFile:
    """It keeps the file open, so that pruning cannot take it away. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.limit: int | None = None  # the size that it is taken to have, although it grows
        self.unreadable_records = 0  # of a known type, but not of its shape
        try:
            self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise RecordingError(f"cannot read {path}: {error.strerror}") from None
        weakref.finalize(self, os.close, self._fd)
        if not stat.S_ISREG(os.fstat(self._fd).st_mode):
            raise RecordingError(f"{path} is not a recording: it is not a regular file")
        self._check_preamble()
        first = self.frame_at(len(PREAMBLE))
        self.origin = Origin()
        if first and first.whole and first.kind == FrameKind.ORIGIN:
            self.origin = self.parse(first.payload, Origin, len(PREAMBLE))

    def _check_preamble(self) -> None:
        head = self.read(0, len(PREAMBLE))
        if not head:
            raise RecordingError(f"{self.path} is not a recording: it is empty")
        if not SIGNATURE.startswith(head[: len(SIGNATURE)]):
            raise RecordingError(f"{self.path} is not a torch-tui recording")
        version = int.from_bytes(head[len(SIGNATURE) :], "little")
        if version > VERSION:
            raise RecordingError(
                f"{self.path} is a recording of format version {version}, newer than this release"
                f" reads ({VERSION}). Upgrade torch-tui to open it."
            )
        if version == 0 and len(head) > len(SIGNATURE):
            raise self.damaged(len(SIGNATURE), "there is no format version 0")

    @property
    def size(self) -> int:
        return self.limit or os.fstat(self._fd).st_size

    @property
    def modified_at(self) -> float:
        return os.fstat(self._fd).st_mtime

    def being_written(self) -> bool:
        """A writer holds a lock, which ends with its process."""
        try:
            fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:  # this file system has no locks
            return time.time() - self.modified_at < SILENCE_S
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        return False

    def read(self, offset: int, count: int) -> bytes:
        try:
            return os.pread(self._fd, count, offset)
        except OSError as error:
            raise RecordingError(f"cannot read {self.path}: {error.strerror}") from None

    def damaged(self, offset: int, why: str) -> RecordingError:
        return RecordingError(f"{self.path} is damaged at byte {offset:,}: {why}")

    def frame_at(self, offset: int) -> Frame | None:
        """None if the file ends before the frame's payload begins."""
        head = self.read(offset, FRAME_BYTES)
        if len(head) < FRAME_BYTES:
            return None
        if not is_frame_head(head):
            # After a power cut, a file can be longer than what reached the disk.
            if not any(head) and not any(self.read(self.size - FRAME_BYTES, FRAME_BYTES)):
                return None
            raise self.damaged(offset, "a frame's header fails its checksum")
        _, kind, length, checksum = FRAME_FIELDS.unpack_from(head)
        if length > MAX_FRAME_BYTES:
            raise self.too_large(offset, "frame", MAX_FRAME_BYTES)
        payload = self.read(offset + FRAME_BYTES, length)
        whole = len(payload) == length
        if whole and zlib.crc32(payload) != checksum:
            raise self.damaged(offset, "a frame fails its checksum")
        return Frame(kind, payload, offset + FRAME_BYTES + length, whole)

    def verify(self, max_frames: float = math.inf, max_bytes: float = math.inf) -> bool:
        """Tests the checksums, without decoding. False if a limit came before the end."""
        offset, frames = len(PREAMBLE), 0
        while frame := self.frame_at(offset):
            offset, frames = frame.end, frames + 1
            if frames > max_frames or offset > max_bytes:
                return False
        return True

    def too_large(self, offset: int, what: str, limit: int) -> RecordingError:
        return self.damaged(offset, f"a {what} is larger than the limit of {limit >> 20} MiB")

    def inflate(self, stream: "zlib._Decompress", payload: bytes, offset: int) -> bytes:
        try:
            data = stream.decompress(payload, MAX_FRAME_BYTES + 1)
        except zlib.error:
            raise self.damaged(offset, "a frame cannot be decompressed") from None
        if len(data) > MAX_FRAME_BYTES:
            raise self.too_large(offset, "frame", MAX_FRAME_BYTES)
        if stream.unused_data:
            raise self.damaged(offset, "a frame goes on after its data")
        return data

    def parse(self, data: bytes, kind: type[T], offset: int) -> T:
        try:
            return msgspec.msgpack.decode(data, type=kind)
        except UNDECODABLE:
            raise self.damaged(offset, "a frame holds malformed data") from None

    def split(self, data: bytes, offset: int, whole: bool) -> Iterator[Entry]:
        at = 0
        while at + ENTRY.size <= len(data):
            kind, length = ENTRY.unpack_from(data, at)
            if length > MAX_RECORD_BYTES:
                raise self.too_large(offset, "record", MAX_RECORD_BYTES)
            if not length:
                raise self.damaged(offset, "a record is empty")
            start, at = at + ENTRY.size, at + ENTRY.size + length
            if at <= len(data):
                yield Entry(kind, data[start:at])
        if whole and at != len(data):
            raise self.damaged(offset, "a record runs past the end of its frame")

    def decode(self, entry: Entry) -> Record | None:
        """None for what a later release has added."""
        if entry.kind not in _ENTRY_KINDS:
            return None
        try:
            return codec.decode(entry.body)
        except UNDECODABLE:
            pass
        try:
            tag = codec.tag_of(entry.body)
        except UNDECODABLE:
            raise RecordingError(f"{self.path} is damaged: it holds a malformed record") from None
        self.unreadable_records += tag in codec.TYPES_BY_TAG
        return None


def is_frame_head(head: bytes) -> bool:
    fields, checksum = head[: FRAME_FIELDS.size], head[FRAME_FIELDS.size : FRAME_BYTES]
    return fields.startswith(MARK) and zlib.crc32(fields).to_bytes(4, "little") == checksum


class Cursor:
    """Walks the entries from a segment's start, and can go on when the file has grown."""

    def __init__(self, file: RecordingFile, offset: int = len(PREAMBLE)) -> None:
        self.file = file
        self.offset = offset
        self._stream: zlib._Decompress | None = None

    def entries(
        self, *, to_the_cut: bool = False, one_segment: bool = False, until: float = math.inf
    ) -> Iterator[Entry]:
        """`to_the_cut` adds the whole entries of an unfinished last frame, and is final."""
        file, inflated_bytes = self.file, 0
        while self.offset < until and (frame := file.frame_at(self.offset)):
            if not (frame.whole or to_the_cut):
                return
            if frame.kind == FrameKind.SEGMENT:
                if one_segment and self._stream:
                    return
                self._stream = zlib.decompressobj()
            offset, self.offset = self.offset, frame.end
            if frame.kind in (FrameKind.SEGMENT, FrameKind.MORE):
                if self._stream is None:
                    raise file.damaged(offset, "a segment has no beginning")
                data = file.inflate(self._stream, frame.payload, offset)
                inflated_bytes += len(data)
                if one_segment and inflated_bytes > MAX_SEGMENT_BYTES:
                    raise file.too_large(offset, "segment", MAX_SEGMENT_BYTES)
                yield from file.split(data, offset, frame.whole)
