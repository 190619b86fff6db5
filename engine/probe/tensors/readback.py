"""Brings values to the host: at once on the CPU, and in batches from an accelerator."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Values = NDArray[np.float64]
Callback = Callable[[list[Values]], None]


class Readback:
    """Callbacks run in the order in which they were given.

    The core flushes on entry to a backward and to an optimizer step, so there is one device sync
    a record, and each comes when there is still time to act on what it shows.
    """

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self.always_batch = False  # treats the CPU as an accelerator
        self._on_error = on_error
        self._queue: list[tuple[list[torch.Tensor], Callback]] = []

    def is_immediate(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu and not self.always_batch and not self._queue

    def later(self, tensors: Sequence[torch.Tensor], callback: Callback) -> None:
        """`callback` gets float64 copies of these real, dense tensors as they are now."""
        copies = [
            tensor.detach().to(torch.float32 if tensor.is_mps else torch.float64, copy=True)
            for tensor in tensors
        ]
        if not self._queue and all(map(self.is_immediate, copies)):
            callback([copy.numpy() for copy in copies])
        else:
            self._queue.append((copies, callback))

    def numbers(
        self, scalars: Sequence[torch.Tensor], callback: Callable[[list[Any]], None]
    ) -> None:
        """As `later`, for tensors of one element."""
        if all(map(self.is_immediate, scalars)) and not self._queue:
            callback([scalar.item() for scalar in scalars])
        else:
            self.later(scalars, lambda arrays: callback([array.item() for array in arrays]))

    def then(self, action: Callable[[], None]) -> None:
        """Run `action` once all that was asked for so far has arrived."""
        if self._queue:
            self._queue.append(([], lambda _: action()))
        else:
            action()

    @property
    def is_waiting(self) -> bool:
        return bool(self._queue)

    def discard(self) -> None:
        self._queue.clear()

    def flush(self) -> None:
        """What the callbacks themselves ask for waits for the next flush."""
        if not self._queue:
            return
        queue, self._queue = self._queue, []
        arrays = iter(self._fetch([tensor for tensors, _ in queue for tensor in tensors]))
        for tensors, callback in queue:
            values = [next(arrays) for _ in tensors]
            try:
                callback(values)
            except Exception as error:
                self._on_error(error)

    def drain(self) -> None:
        while self._queue:
            self.flush()

    def _fetch(self, tensors: list[torch.Tensor]) -> list[Values]:
        """One transfer: tensors on further accelerators first join those on the first."""
        remote = [t for t in tensors if self.always_batch or not t.is_cpu]
        if not remote:
            return [tensor.numpy() for tensor in tensors]
        flat = torch.cat([t.reshape(-1).to(remote[0].device) for t in remote]).cpu().double()
        pieces = iter(flat.split([t.numel() for t in remote]))
        return [
            (next(pieces).reshape(t.shape) if self.always_batch or not t.is_cpu else t).numpy()
            for t in tensors
        ]
