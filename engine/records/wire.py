"""Frames on the socket between a probe and the runner: a 4-byte length, then a pickle.

The pickle holds a tag and a dict of builtins, and loading it can call nothing else. The two ends
may be different versions of Python, and the probe's has only the standard library.
"""

import io
import pickle
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from .commands import Command
from .plain import Plain

LENGTH_BYTES = 4
PROTOCOL = 5
PICKLING_DEPTH = 64  # each container within a record counts twice against the recursion limit
_BUILTINS: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, str, float, int)}

T = TypeVar("T")


class UnreadableFrame(Exception):
    pass


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle asks only about what is no plain builtin, such as a part or a `torch.Size`."""
        if isinstance(value, Plain):
            return dict, (value.__dict__,)
        if isinstance(value, type):
            return NotImplemented
        if isinstance(value, tuple):
            return list, (tuple(value),)
        for kind in _BUILTINS.values():
            if isinstance(value, kind):
                return kind, (str.__str__(value) if kind is str else kind(value),)
        raise TypeError(f"a record cannot hold a {type(value).__name__}")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _BUILTINS[name]


class FrameWriter:
    """For one thread. Making a pickler costs as much as a small record does, so it keeps one."""

    def __init__(self) -> None:
        self._body = bytearray()
        self._pickler = _Pickler(SimpleNamespace(write=self._body.extend), PROTOCOL)
        self._pickler.fast = True  # it remembers nothing that it has written

    def frame(self, message: Plain) -> bytes:
        body, content = self._body, (message.TAG, message.__dict__)
        try:
            body.clear()
            self._pickler.dump(content)
        except RecursionError:  # the script has left too little of its stack
            limit = sys.getrecursionlimit()
            sys.setrecursionlimit(limit + PICKLING_DEPTH)
            try:
                body.clear()
                self._pickler.dump(content)
            finally:
                sys.setrecursionlimit(limit)
        return len(body).to_bytes(LENGTH_BYTES, "little") + body


def frame(message: Plain) -> bytes:
    return FrameWriter().frame(message)


def command_type(tag: str) -> type[Command]:
    return next(kind for kind in Command.__subclasses__() if tag == kind.TAG)


def build_command(tag: str, fields: dict[str, Any]) -> Command:
    return _build(command_type(tag), fields)


def _build(kind: Any, fields: dict[str, Any]) -> Any:
    inner = {n: _build(kind.__annotations__[n], v) for n, v in fields.items() if type(v) is dict}
    return kind(**fields | inner)


class FrameReader(Generic[T]):
    """Turns a stream's chunks into messages, which `build` makes from a tag and the fields."""

    def __init__(self, build: Callable[[str, dict[str, Any]], T]) -> None:
        self._build = build
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> Iterator[T]:
        """After an `UnreadableFrame`, the next call goes on with the frame behind it."""
        buffer = self._buffer
        buffer += chunk
        while len(buffer) >= LENGTH_BYTES:
            end = LENGTH_BYTES + int.from_bytes(buffer[:LENGTH_BYTES], "little")
            if len(buffer) < end:
                return
            body = io.BytesIO(buffer[LENGTH_BYTES:end])
            del buffer[:end]
            try:
                message = self._build(*_Unpickler(body).load())
            except Exception as error:  # pickle raises errors of many types at bad data
                raise UnreadableFrame(f"{type(error).__name__}: {error}") from None
            yield message
