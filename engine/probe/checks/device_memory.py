"""Reads an accelerator's memory counters, which costs no device sync."""

import torch

from ...records.loop import DeviceMemory
from ..training.check import Check
from ..training.context import Context
from ..training.events import LiveBackward

READING_COST = 24.0  # the allocator builds a large table of statistics for each reading


class DeviceMemoryCheck(Check):
    name = "device memory"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pace = context.pace(free_turns=2)
        self._peak_bytes = 0

    def backward_began(self, backward: LiveBackward) -> None:
        """The activations are at their largest here."""
        if not backward.tensors or backward.tensors[0].is_cpu:
            return
        device = backward.tensors[0].device
        if device.type not in ("cuda", "mps") or not self._pace.due(READING_COST):
            return
        if device.type == "cuda":
            allocated = torch.cuda.memory_allocated(device)
            self._peak_bytes = torch.cuda.max_memory_allocated(device)
        else:
            allocated = torch.mps.current_allocated_memory()
            self._peak_bytes = max(self._peak_bytes, allocated)
        self.context.emit(
            DeviceMemory(
                step=backward.facts.step,
                device=str(device),
                allocated_bytes=allocated,
                peak_bytes=self._peak_bytes,
            )
        )
