"""Reads /proc a few dozen times in the first thousand steps."""

import mmap
import os
from contextlib import suppress

import torch

from ....records.trends import HostMemory, MemoryCensus
from ...training.check import Check
from ...training.context import Context
from ...training.events import LiveBackward
from .containers import Census

FIRST_STEP = 10  # by now the optimizer has its state, and the allocator its blocks
FEWEST_GAP_STEPS, MOST_GAP_STEPS = 5, 200
FIRST_CENSUS_STEP = 30
CENSUS_SPACING = 1.5  # each comes this many times as late as the last
CENSUS_GROWTH_BYTES = 16 << 20  # on the CPU, a run that has grown by less needs none
_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class HostMemoryCheck(Check):
    name = "host memory"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._census, self._census_step = Census(), float(FIRST_CENSUS_STEP)
        self._first_resident = 0

    def backward_began(self, backward: LiveBackward) -> None:
        step = backward.facts.step
        if step < FIRST_STEP:
            self.context.rest(FIRST_STEP - step - 1)
            return
        self.context.rest(min(max(step // 20, FEWEST_GAP_STEPS), MOST_GAP_STEPS))
        resident, reserved = process_bytes()
        self._first_resident = self._first_resident or resident
        device = backward.tensors[0].device if backward.tensors else torch.device("cpu")
        has_grown = resident - self._first_resident >= CENSUS_GROWTH_BYTES
        if step >= self._census_step and (has_grown or device.type != "cpu"):
            self._census_step = step * CENSUS_SPACING
            census = MemoryCensus(
                step=step,
                growing=self._census.growing(step),
                host_limit_bytes=_host_limit(resident),
                device_limit_bytes=_device_limit(device),
            )
            self.context.emit(census)
        if resident:
            self.context.emit(
                HostMemory(step=step, resident_bytes=resident, reserved_bytes=reserved)
            )


def process_bytes() -> tuple[int, int]:
    """Resident and reserved. Both are 0 on a system without /proc."""
    pages = _words("/proc/self/statm")
    if len(pages) < 6:
        return 0, 0
    _, resident, shared, _, _, data = map(int, pages[:6])
    return (resident - shared) * mmap.PAGESIZE, data * mmap.PAGESIZE


def _host_limit(resident: int) -> int | None:
    limits = [int(word) for path in _GROUP_LIMITS for word in _words(path) if word.isdigit()]
    if b"MemAvailable:" in (words := _words("/proc/meminfo")):
        limits.append(resident + 1024 * int(words[words.index(b"MemAvailable:") + 1]))
    return min(limits, default=None)


def _device_limit(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    return int(torch.cuda.get_device_properties(device).total_memory)


def _words(path: str) -> list[bytes]:
    """Not through `open`, which the script may have mocked."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 1024).split()
        finally:
            os.close(descriptor)
    return []
