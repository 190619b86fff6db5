from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..records.loop import Backward, DeviceMemory
from ..records.trends import GrowingContainer, HostMemory, MemoryCensus
from .base import Context, Rule

MIB = 1 << 20
HOST = "host"
MIN_GROWTH_BYTES = 100_000_000  # healthy small runs add a tenth of this
MIN_GROWTH_SHARE = 0.1  # of what it held before; a large process drifts by more
QUARTER_SHARE = 0.15  # of the growth, in each quarter: one jump is no trend
# Caches of kernels and of compiled code fill over the first steps, but not with gigabytes.
MIN_STEPS, FAST_GROWTH_BYTES = 200, 2_000 * MIB
MIN_READINGS, MAX_READINGS = 8, 256
RISE_SHARE = 0.01  # of the growth; a smaller rise does not end a pause
# A backward's saved tensors may grow by design, as sequences get longer. Up to this many times as
# much memory comes with them.
BYTES_A_SAVED_BYTE = 4
WEIGHING_ERROR = 3  # one item stands for all of a container's, so it is off by up to this factor


class _Reading(NamedTuple):
    step: int
    used: int
    reserved: int
    saved: int
    time_s: float


class _Growth(NamedTuple):
    first: _Reading
    last: _Reading
    size_bytes: int

    @property
    def bytes_a_step(self) -> float:
        return self.size_bytes / (self.last.step - self.first.step)


class MemoryGrowth(Rule):
    name = "memory-growth"
    summary = "memory has kept growing"
    reads = (HostMemory, DeviceMemory, MemoryCensus, Backward)
    superseded_by = ("graph-leak",)
    explanation = f"""\
The memory of the process, or of its device, has grown by at least {MIN_GROWTH_BYTES // 10**6} MB
and {MIN_GROWTH_SHARE:.0%} over {MIN_STEPS} steps or more. Each quarter of that time added at least
{QUARTER_SHARE:.0%} of the growth, and it has not stopped. The finding says when memory would run
out, and names the list, dict or cache that grows, if a variable of the script leads to one. While
the run goes on this is only a suspicion, since a buffer may yet fill.

It stays quiet for one jump, for memory that is given back each epoch, for mapped files, for a
buffer that was allocated at the start, for a `deque` whose `maxlen` fits in memory, and for
activations that grow with the batches. Host memory is read on Linux only, and not in DataLoader
workers.

Empty lists of results after each epoch, keep numbers in place of tensors, and give caches a size.
For a buffer that is meant to grow, pass `--ignore memory-growth`.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._readings: dict[str, list[_Reading]] = {}  # for the host and for each device
        self._growths: dict[str, _Growth] = {}
        self._census = MemoryCensus(step=0)
        self._saved_bytes, self._time_s, self._test = 0, 0.0, context.test

    def observe(self, record: HostMemory | DeviceMemory | MemoryCensus | Backward) -> None:
        if self._test != self.context.test:  # what earlier tests left is no growth of this one's
            self._readings, self._growths, self._test = {}, {}, self.context.test
        if isinstance(record, Backward):
            self._saved_bytes, self._time_s = record.saved_bytes or 0, record.time_s
        elif isinstance(record, MemoryCensus):
            self._census = record
        elif isinstance(record, HostMemory):
            self._add(HOST, record.step, record.resident_bytes, record.reserved_bytes)
        else:
            self._add(record.device, record.step, record.allocated_bytes, record.allocated_bytes)

    def _add(self, where: str, step: int, used: int, reserved: int) -> None:
        readings = self._readings.setdefault(where, [])
        readings.append(_Reading(step, used, reserved, self._saved_bytes, self._time_s))
        if len(readings) > MAX_READINGS:
            gap = 2 * (step - readings[0].step) // MAX_READINGS + 1
            readings[1:] = {reading.step // gap: reading for reading in readings[1:]}.values()
        # The first quarter may hold a jump of its own, such as the first evaluation's.
        later = readings[_index_at(readings, 0.25) :]
        growth = _steady_growth(readings) or _steady_growth(later)
        self._growths.pop(where, None)
        if growth and not self._is_filling_a_buffer(where, growth):
            self._growths[where] = growth
        if self._growths:
            # What piles up on a device has a part on the host too.
            self._suspect(*min(self._growths.items(), key=lambda entry: entry[0] == HOST))
        else:
            self.withdraw(self.name)

    def _limit(self, where: str) -> int | None:
        return self._census.host_limit_bytes if where == HOST else self._census.device_limit_bytes

    def _holder(self, where: str, growth: _Growth) -> GrowingContainer | None:
        """The container that grows about as fast as the memory does, or else a cache that grows."""
        for container in self._census.growing:
            share = container.items_a_step * _item_bytes(container, where) / growth.bytes_a_step
            if 1 / WEIGHING_ERROR <= share <= WEIGHING_ERROR:
                return container
        return next(
            (c for c in self._census.growing if c.kind == "cache" and not c.max_items), None
        )

    def _is_filling_a_buffer(self, where: str, growth: _Growth) -> bool:
        holder, limit = self._holder(where, growth), self._limit(where)
        if not (holder and holder.max_items and limit):
            return False
        return growth.first.used + holder.max_items * _item_bytes(holder, where) <= limit

    def _suspect(self, where: str, growth: _Growth) -> None:
        first, last, size_bytes = growth
        ends = (f"{_size(reading.used)} at step {reading.step}" for reading in (first, last))
        evidence = ["from {} to {}".format(*ends)]
        if (limit := self._limit(where)) and limit > last.used:
            steps = (limit - last.used) / growth.bytes_a_step
            seconds = steps * (last.time_s - first.time_s) / (last.step - first.step)
            evidence.append(
                f"at this pace, the {_size(limit)} that it can have would run out near step "
                f"{float(f'{last.step + steps:.2g}'):,.0f}, in {_duration(seconds)}"
            )
        remedy = "Look for a list, dict or cache that gains an item with each step."
        if holder := self._holder(where, growth):
            each = _item_bytes(holder, where)
            evidence.append(
                f"the {holder.kind} {holder.name} keeps growing: {holder.items:,} items at step "
                f"{self._census.step}" + (f", of about {_size(each)} each" if each else "")
            )
            remedy = f"Empty {holder.name} once it has been used, or keep less in it."
            if holder.kind == "cache":
                remedy = f"Give {holder.name} a maxsize. A tensor as a key never matches again."
        memory = "Host memory" if where == HOST else f"Memory on {where}"
        self.suspect(
            self.name,
            first.step,
            f"{memory} has grown by {_size(size_bytes)} since step {first.step}, about "
            f"{_size(growth.bytes_a_step)} a step.",
            place=holder.place if holder else None,
            subjects=[where],
            evidence=evidence,
            remedy=f"{remedy} If it is a buffer that will fill, pass --ignore memory-growth.",
        )


def _index_at(readings: Sequence[_Reading], share: float) -> int:
    """Of the last reading within that share of their steps."""
    step = readings[0].step + share * (readings[-1].step - readings[0].step)
    return bisect_right(readings, step, key=lambda reading: reading.step) - 1


def _floors(values: Sequence[int]) -> list[int]:
    """What has never been given back since."""
    return list(accumulate(reversed(values), min))[::-1]


def _steady_growth(readings: Sequence[_Reading]) -> _Growth | None:
    first, last = readings[0], readings[-1]
    if len(readings) < MIN_READINGS or last.used - first.used < MIN_GROWTH_BYTES:
        return None
    steps, used, reserved, saved, _ = zip(*readings, strict=True)
    floors, quarters = _floors(used), [_index_at(readings, at / 4) for at in range(5)]
    grown = floors[-1] - floors[0]
    is_long = last.step - first.step >= MIN_STEPS or grown >= FAST_GROWTH_BYTES
    if not is_long or grown < MIN_GROWTH_SHARE * first.used:
        return None
    # Pages of a buffer that was allocated long ago become resident, with no more reserved.
    for column in (floors, _floors(reserved)):
        total = column[-1] - column[0]
        least = min(column[end] - column[start] for start, end in pairwise(quarters))
        if total < MIN_GROWTH_BYTES or least < QUARTER_SHARE * total:
            return None
    activations = max(saved[quarters[3] :]) - max(saved[: quarters[1] + 1])
    if BYTES_A_SAVED_BYTE * activations > grown or _has_stopped(steps, floors):
        return None
    return _Growth(first, last, grown)


def _has_stopped(steps: Sequence[int], floors: Sequence[int]) -> bool:
    """Growth may come in stairs, so the pause must be longer than any before it."""
    risen_at, height, longest = steps[0], floors[0], 0
    for step, floor in zip(steps, floors, strict=True):
        if floor - height >= RISE_SHARE * (floors[-1] - floors[0]):
            risen_at, height, longest = step, floor, max(longest, step - risen_at)
    return steps[-1] - risen_at > 2 * longest


def _item_bytes(container: GrowingContainer, where: str) -> int:
    return container.item_host_bytes if where == HOST else container.item_device_bytes


def _size(size_bytes: float) -> str:
    units = ((1 << 30, "GiB"), (MIB, "MiB"), (1 << 10, "KiB"))
    unit, name = next((entry for entry in units if size_bytes >= entry[0]), (1, "B"))
    return f"{size_bytes / unit:.{0 if size_bytes >= 10 * unit else 1}f} {name}"


def _duration(seconds: float) -> str:
    unit, name = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"about {seconds / unit:,.0f} {name}"
