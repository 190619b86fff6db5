"""Ranges of autograd's sequence numbers, each with what was running while they were given out."""

from bisect import bisect_right
from typing import Generic, TypeVar

MAX_SPANS = 100_000
Value = TypeVar("Value")


class Spans(Generic[Value]):
    def __init__(self) -> None:
        self._starts: list[int] = []
        self._rest: list[tuple[int, Value]] = []

    def add(self, start: int, end: int, value: Value) -> None:
        """One that is out of order comes from another thread's counter, and is dropped."""
        if end <= start or (self._rest and start < self._rest[-1][0]):
            return
        if len(self._starts) >= MAX_SPANS:
            del self._starts[: MAX_SPANS // 2], self._rest[: MAX_SPANS // 2]
        self._starts.append(start)
        self._rest.append((end, value))

    def at(self, number: int) -> Value | None:
        index = bisect_right(self._starts, number) - 1
        return self._rest[index][1] if index >= 0 and number < self._rest[index][0] else None

    def since(self, number: int) -> "Spans[Value]":
        index = max(bisect_right(self._starts, number) - 1, 0)
        copy: Spans[Value] = Spans()
        copy._starts, copy._rest = self._starts[index:], self._rest[index:]
        return copy
