"""Records in msgpack, as recordings hold them. The script's process never imports this."""

from functools import cache
from typing import Any

from msgspec import Struct, ValidationError, msgpack

from . import RECORD_TYPES
from .base import Record
from .plain import Plain

TYPES_BY_TAG = {kind.TAG: kind for kind in RECORD_TYPES}


class _Tagged(Struct):
    type: str


_TAG_DECODER = msgpack.Decoder(_Tagged)
_ENCODER = msgpack.Encoder()


def encode(record: Record) -> bytes:
    """`type` comes first, and defaults are left out."""
    return _pack({"type": record.TAG, **_without_defaults(record)})


def tag_of(body: bytes) -> str:
    return _TAG_DECODER.decode(body).type


def decode(body: bytes) -> Record:
    """Raises `msgspec.DecodeError` for what is no record of a known type."""
    return _decoder(tag_of(body)).decode(body)


def build_record(tag: str, fields: dict[str, Any]) -> Record:
    """Goes by way of msgpack, which checks each value's type, and that a recording can hold it."""
    return _decoder(tag).decode(_pack(fields))


@cache
def _decoder(tag: str) -> msgpack.Decoder[Record]:
    if tag not in TYPES_BY_TAG:
        raise ValidationError(f"no record has the type {tag!r}")
    return msgpack.Decoder(TYPES_BY_TAG[tag])


def _without_defaults(whole: Plain) -> dict[str, Any]:
    fields = {}
    for name, default in whole.DEFAULTS.items():
        value = getattr(whole, name)
        if type(value) is type(default) and value == default:
            continue
        if isinstance(value, Plain):
            value = _without_defaults(value)
        elif type(value) is list and value and isinstance(value[0], Plain):
            value = [_without_defaults(part) for part in value]
        fields[name] = value
    return fields


def _pack(fields: dict[str, Any]) -> bytes:
    try:
        return _ENCODER.encode(fields)
    except UnicodeEncodeError:  # a path or name that is not valid UTF-8
        return _ENCODER.encode(_escaped(fields))


def _escaped(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    return [_escaped(item) for item in value] if isinstance(value, list | tuple) else value
