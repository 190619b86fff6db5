"""Keeps our small allocations from growing the heap of a model that trains on the CPU.

Torch aligns its blocks, and glibc frees the slivers left over on either side of one. A freed
gradient is then too short for the next, aligned one unless it can join its slivers. Each sliver
that is in use at that moment strands a whole gradient, and the heap grows by as much. glibc hands
out free small blocks oldest first, so a stock of older ones keeps the slivers free.
"""

import ctypes
import platform

from .tensors.norms import EXACT_ELEMENTS
from .training.check import BackwardPass, Check

SLIVER_BYTES = range(24, 128, 16)
SPARE_BLOCKS = 1000  # of each size: more than a step takes, and 1 MB in all


class SpareBlocks(Check):
    name = "spare blocks on the heap"

    def install(self) -> None:
        self._stocked = False

    def before_backward(self, backward: BackwardPass) -> None:
        if not self._stocked:
            self._stocked = True
            if any(t.is_cpu and t.numel() > EXACT_ELEMENTS for t in backward.tensors):
                stock_up()


def stock_up() -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes, libc.free.restype = [ctypes.c_void_p], None
    blocks = [libc.malloc(size) for size in SLIVER_BYTES for _ in range(2 * SPARE_BLOCKS)]
    for block in blocks[::2]:  # the others stay for good, or these would merge
        libc.free(block)
