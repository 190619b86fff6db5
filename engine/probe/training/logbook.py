"""Turns the numbers that the script logs, by any means, into records."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from ...bounded import BoundedDict
from ...records.base import Record
from ...records.logs import MAX_LOGGED_NAMES
from ...records.loop import Logged
from ..compat.modes import is_recording, unobserved
from ..script.numpy_values import numpy_classes
from ..script.variables import is_a
from ..tensors.readable import scalar
from ..tensors.readback import Readback
from .clock import Clock

API, BAR = "engine.log", "tqdm"
MAX_NAME_CHARACTERS = 200
MAX_REPEATS = 256  # of one name in one step; after that, the 512th, the 1,024th and so on are kept
MAX_BARS = 64


class Logbook:
    def __init__(
        self,
        clock: Clock,
        readback: Readback,
        emit: Callable[[Record], None],
        unchecked: Callable[[str, str], None],
    ) -> None:
        self.sources: dict[str, str] = {}  # by name: the logger that it is taken from
        self.is_evaluating = False
        self._clock, self._readback, self._emit, self._unchecked = clock, readback, emit, unchecked
        self._rivals: dict[str, set[str]] = {}  # by name: who has logged it since its source did
        self._held: dict[str, tuple[str, float]] = {}  # by name: its source and latest value
        self._bars: BoundedDict[int, int] = BoundedDict(MAX_BARS)  # by id: the work before each
        self._repeats: dict[str, int] = {}  # by name, in one step
        self._repeats_step = self._graph_built_at = -1
        self._is_full = False

    def write(self, source: str, values: Iterable[tuple[str, Any]], logger: int = 0) -> None:
        """Whatever is not one real number is passed over. `logger` is the id of what got them."""
        # A bar over an evaluation shows running means, of which only the last one counts.
        is_running_mean = source == BAR and self.is_evaluating
        is_running_mean &= self._bars.get(logger) == self._work_done()
        # To send a record is to count as a rank, which a process that never trains must not.
        holds = is_running_mean or not (self._clock.started or source == API)
        numbers, tensors = {}, {}
        for name, value in values:
            number = value if type(value) is float else _number(value)
            name = name[:MAX_NAME_CHARACTERS]
            if number is None or not self._admits(name, source, may_own=not is_running_mean):
                continue
            if not (holds or source == API) and self._is_too_frequent(name):
                continue
            if isinstance(number, Tensor):
                tensors[name] = number
            else:
                numbers[name] = number
        if numbers or tensors:
            step = None if holds else self._step()
            arrived = functools.partial(self._arrived, source, step, numbers, list(tensors))
            if tensors:
                _read(self._readback, list(tensors.values()), arrived)
            else:
                self._readback.then(arrived, [])

    def bar_made(self, bar: int) -> None:
        self._bars[bar] = self._work_done()

    def graph_built(self) -> None:
        self._graph_built_at = self._work_done()

    def release(self) -> None:
        """Sends what was held back before the first step, or during an evaluation."""
        if self._clock.started and (self._held or self._readback.is_waiting):
            self._readback.then(self._release, self._clock.step)

    def _admits(self, name: str, source: str, may_own: bool) -> bool:
        """A name that goes to several loggers is taken from one: that which gets it most often."""
        owner = self.sources.get(name)
        if owner is None and len(self.sources) >= MAX_LOGGED_NAMES:
            if not self._is_full:
                self._is_full = True
                text = f"logged values: only the first {MAX_LOGGED_NAMES} names are kept"
                self._unchecked("logged names", f"{text}, and {name!r} came after them")
            return False
        if not may_own:
            return not self.sources.setdefault(name, "")
        if owner and owner != source and source != API:
            rivals = self._rivals.setdefault(name, set())
            if source not in rivals:
                rivals.add(source)
                return False
        self.sources[name] = source
        self._rivals.pop(name, None)
        return True

    def _is_too_frequent(self, name: str) -> bool:
        """Records wait for the next backward, which in a loop of another kind never comes."""
        if self._repeats_step != self._clock.step:
            self._repeats_step = self._clock.step
            self._repeats.clear()
        self._repeats[name] = count = self._repeats.get(name, 0) + 1
        return count > MAX_REPEATS and count.bit_count() > 1

    def _work_done(self) -> int:
        return self._clock.backward_calls + self._clock.optimizer_steps

    def _step(self) -> int:
        """A step is counted from its first backward, but its loss may be logged before that."""
        clock = self._clock
        return clock.step + (
            self._graph_built_at == self._work_done() and clock.step_looks_complete
        )

    def _arrived(
        self,
        source: str,
        step: int | None,
        numbers: dict[str, float],
        names: list[str],
        read: list[Any],
    ) -> None:
        numbers.update(zip(names, map(float, read), strict=True))
        if step is None:
            self._held.update((name, (source, value)) for name, value in numbers.items())
        else:
            self._emit(Logged(step=step, values=numbers, source=source))

    def _release(self, step: int) -> None:
        by_source: dict[str, dict[str, float]] = {}
        for name, (source, value) in self._held.items():
            by_source.setdefault(source, {})[name] = value
        self._held.clear()
        for source, values in by_source.items():
            self._emit(Logged(step=step, values=values, source=source))


_read = unobserved(Readback.numbers)
_scalar = unobserved(scalar)


def _number(value: Any) -> float | Tensor | None:
    """Only known types are converted, since a `__float__` may be the script's own code."""
    if is_a(value, Tensor):
        return None if is_recording() else _scalar(value)
    if type(value) in numpy_classes("ndarray") and value.size == 1:
        value = value.item()
    numbers = (int, float, *numpy_classes("integer", "floating", "bool_"))
    try:
        return float(value) if is_a(value, numbers) else None
    except OverflowError:
        return None
