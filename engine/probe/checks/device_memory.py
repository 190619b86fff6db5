"""Reads an accelerator's memory counters, which costs no device sync."""

import torch

from ...records.loop import DeviceMemory
from ..training.check import BackwardPass, Check

INTERVAL_S = 0.25  # the allocator builds a large table of statistics for each reading


class AcceleratorMemory(Check):
    name = "device memory"

    def install(self) -> None:
        self._due_s = 0.0
        self._peak_bytes = 0

    def before_backward(self, backward: BackwardPass) -> None:
        """The activations are at their largest here."""
        if not backward.tensors or backward.tensors[0].is_cpu:
            return
        device, now_s = backward.tensors[0].device, self.probe.clock.now_s()
        if now_s < self._due_s or device.type not in ("cuda", "mps"):
            return
        self._due_s = now_s + INTERVAL_S
        if device.type == "cuda":
            allocated = torch.cuda.memory_allocated(device)
            self._peak_bytes = torch.cuda.max_memory_allocated(device)
        else:
            allocated = torch.mps.current_allocated_memory()
            self._peak_bytes = max(self._peak_bytes, allocated)
        self.probe.emit(
            DeviceMemory(
                step=backward.step,
                device=str(device),
                allocated_bytes=allocated,
                peak_bytes=self._peak_bytes,
            )
        )
