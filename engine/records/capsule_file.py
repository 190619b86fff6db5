"""The frame of a capsule's file, which both processes read. It needs only the standard library.

A file is `MAGIC`, three numbers (the format, the header's length and its checksum), the header in
JSON, a body of `body_bytes` and the body's checksum. Only a replay reads the body.
"""

import base64
import contextlib
import json
import os
import stat
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from .batches import BatchContents, BatchRow, Field, Picture, Piece
from .capsules import CapsuleKind
from .plain import Plain

MAGIC = b"torch-tui capsule\n"
FORMAT = 1
SUFFIX = ".capsule"
_PIECE_BYTES = 1 << 20
_NUMBERS = struct.Struct("<III")
_CHECKSUM = struct.Struct("<I")


class CapsuleError(Exception):
    """Its text is a whole sentence for the user, and names the file."""


class CapsuleHeader(Plain):
    step: int
    kind: CapsuleKind
    rank: int = 0
    world_size: int = 1
    device: str = "cpu"  # the type of the one that the step ran on, such as "cuda"
    torch_version: str = ""
    seed: int | None = None
    body_bytes: int = 0
    batch: BatchContents | None = None  # for the Batch pane


def write_capsule(path: str, header: CapsuleHeader, body: Iterable[Any]) -> int:
    """Writes it whole or not at all, for its owner alone. Returns its size in bytes."""
    text, unfinished = json.dumps(header, default=_as_json).encode(), f"{path}.part"
    try:
        descriptor = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            file.write(MAGIC + _NUMBERS.pack(FORMAT, len(text), zlib.crc32(text)) + text)
            checksum = 0
            for piece in body:
                file.write(piece)
                checksum = zlib.crc32(piece, checksum)
            file.write(_CHECKSUM.pack(checksum))
            size_bytes = file.tell()
        os.replace(unfinished, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(unfinished)
    return size_bytes


def read_header(path: str | os.PathLike[str]) -> CapsuleHeader:
    """Raises `CapsuleError` unless the file is a capsule of its full length that we can read."""
    with _opened(path) as (header, _):
        return header


def read_capsule(path: str | os.PathLike[str]) -> tuple[CapsuleHeader, bytearray]:
    with _opened(path) as (header, file):
        body = bytearray(header.body_bytes)
        file.readinto(body)  # type: ignore[attr-defined]
        _compare_checksum(file, zlib.crc32(body), path)
        return header, body


def verify(path: str | os.PathLike[str]) -> None:
    """Raises what `read_capsule` would, but holds little of the body in memory."""
    with _opened(path) as (header, file):
        checksum = 0
        for left in range(header.body_bytes, 0, -_PIECE_BYTES):
            checksum = zlib.crc32(file.read(min(left, _PIECE_BYTES)), checksum)
        _compare_checksum(file, checksum, path)


def _compare_checksum(file: BinaryIO, checksum: int, path: object) -> None:
    if file.read() != _CHECKSUM.pack(checksum):
        raise CapsuleError(f"The capsule {path} is damaged: its checksum is wrong.")


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[CapsuleHeader, BinaryIO]]:
    try:
        # A recording may name any path, and opening a pipe would block.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            yield _header_of(file, path), file
    except OSError as error:
        raise CapsuleError(f"Cannot read the capsule {path}: {error.strerror}.") from None


def _header_of(file: BinaryIO, path: object) -> CapsuleHeader:
    info = os.fstat(file.fileno())
    start = file.read(len(MAGIC) + _NUMBERS.size) if stat.S_ISREG(info.st_mode) else b"?"
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise CapsuleError(f"{path} is not a capsule.")
    cut_short = CapsuleError(f"The capsule {path} is cut short.")
    if len(start) < len(MAGIC) + _NUMBERS.size:
        raise cut_short
    version, length, checksum = _NUMBERS.unpack_from(start, len(MAGIC))
    if version > FORMAT:
        raise CapsuleError(
            f"The capsule {path} has format {version}, and this release reads up to {FORMAT}. "
            "Upgrade torch-tui."
        )
    if len(start) + length > info.st_size:
        raise cut_short
    text = file.read(length)
    try:
        if zlib.crc32(text) != checksum:
            raise ValueError
        header = _build(CapsuleHeader, json.loads(text))
        if type(header.step) is not int or not header.step >= 0 <= header.body_bytes:
            raise ValueError
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise CapsuleError(f"The capsule {path} is damaged: its header cannot be read.") from None
    if file.tell() + header.body_bytes + _CHECKSUM.size > info.st_size:
        raise cut_short
    return header


def _as_json(value: Plain | bytes) -> Any:
    return vars(value) if isinstance(value, Plain) else base64.b64encode(value).decode()


_PARTS: dict[str, type[Plain]] = {
    "batch": BatchContents,
    "rows": BatchRow,
    "fields": Field,
    "pieces": Piece,
    "picture": Picture,
}


def _build(kind: Any, fields: dict[str, Any]) -> Any:
    """Fields that a later release has added are passed over."""
    known = {name: value for name, value in fields.items() if name in kind.DEFAULTS}
    for name, value in known.items():
        if name == "pixels":
            known[name] = base64.b64decode(value)
        elif name in _PARTS and type(value) is list:
            known[name] = [_build(_PARTS[name], item) for item in value]
        elif name in _PARTS and value is not None:
            known[name] = _build(_PARTS[name], value)
    return kind(**known)
