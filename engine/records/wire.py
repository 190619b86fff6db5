"""Frames on the socket between a probe and the runner: a 4-byte length, then msgpack."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, msgpack, to_builtins

from . import RECORD_TYPES
from .commands import AnyCommand

LENGTH_BYTES = 4
RECORD_DECODER: msgpack.Decoder[Any] = msgpack.Decoder(functools.reduce(operator.or_, RECORD_TYPES))
COMMAND_DECODER: msgpack.Decoder[Any] = msgpack.Decoder(AnyCommand)
_ENCODER = msgpack.Encoder()


def encode(message: Struct) -> bytes:
    try:
        return _ENCODER.encode(message)
    except UnicodeEncodeError:  # a path or name that is not valid UTF-8
        return _ENCODER.encode(_escaped(to_builtins(message)))


def _escaped(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    return [_escaped(item) for item in value] if isinstance(value, list | tuple) else value


def frame(message: Struct) -> bytes:
    body = encode(message)
    return len(body).to_bytes(LENGTH_BYTES, "little") + body


class FrameReader:
    """Turns a stream's chunks into messages."""

    def __init__(self, decoder: msgpack.Decoder[Any]) -> None:
        self._decoder = decoder
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> Iterator[Any]:
        buffer = self._buffer
        buffer += chunk
        while len(buffer) >= LENGTH_BYTES:
            end = LENGTH_BYTES + int.from_bytes(buffer[:LENGTH_BYTES], "little")
            if len(buffer) < end:
                return
            body = bytes(buffer[LENGTH_BYTES:end])
            del buffer[:end]
            yield self._decoder.decode(body)
