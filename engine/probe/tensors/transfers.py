"""Copies to the host that do not wait, through pinned memory that is used again and never freed.

Once a kernel has failed, as on a label out of range, CUDA aborts the process at the first pinned
block that is freed. The script would then never get to show its own error.
"""

from collections import defaultdict

import torch
from torch import Tensor

from ..compat.lifetimes import never_free

LEAST_ELEMENTS = 512  # of a buffer, so that a few sizes serve all small copies

_spare: defaultdict[tuple[torch.dtype, int], list[Tensor]] = defaultdict(list)


class Transfer:
    """One tensor's values on their way. `values` may be read once it has landed."""

    __slots__ = ("_buffer", "values")

    def __init__(self, tensor: Tensor, waits: bool) -> None:
        self._buffer: Tensor | None = None
        if waits or tensor.is_mps:  # Apple's memory is shared with the host, and needs no pinning
            self.values = tensor.to("cpu", non_blocking=not waits, copy=True)
        else:
            self._buffer = _take(tensor.dtype, tensor.numel())
            self.values = self._buffer[: tensor.numel()].view(tensor.shape)
            self.values.copy_(tensor, non_blocking=True)

    def land(self) -> None:
        """Call it when the device has passed an event that was recorded after the copy."""
        if (buffer := self._buffer) is not None:
            self.values, self._buffer = self.values.clone(), None
            _spare[buffer.dtype, len(buffer)].append(buffer)


def _take(dtype: torch.dtype, elements: int) -> Tensor:
    size = max(1 << (elements - 1).bit_length(), LEAST_ELEMENTS)
    if spare := _spare[dtype, size]:
        return spare.pop()
    with torch.inference_mode(False):  # or it could not be written to outside that mode
        buffer = torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)
    never_free(buffer)
    return buffer
