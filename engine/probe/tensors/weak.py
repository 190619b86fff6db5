"""Refers to a tensor without keeping it alive."""

import weakref

import torch
from torch import Tensor


class WeakTensor:
    """It refers to the storage, since a weak reference to a tensor would block `swap_tensors`. So
    it also outlives a passing view, such as `x.view(-1, 784)`."""

    __slots__ = ("_bytes", "_dtype", "_geometry", "_storage")

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._storage, self._bytes = weakref.ref(storage), storage.nbytes()
        self._dtype = tensor.dtype
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def __call__(self) -> Tensor | None:
        """A tensor of our own in the same memory, unless that has been freed or resized."""
        storage = self._storage()
        if storage is None or storage.nbytes() != self._bytes:
            return None
        empty = torch.empty(0, dtype=self._dtype, device=storage.device)
        return empty.set_(storage, *self._geometry)

    @property
    def form(self) -> tuple[torch.dtype, torch.Size]:
        return self._dtype, self._geometry[1]

    def shares_start(self, tensor: Tensor) -> bool:
        is_same = self._storage() is tensor.untyped_storage()
        return is_same and self._geometry[0] == tensor.storage_offset()


def weak_data(tensor: Tensor) -> WeakTensor | None:
    """None unless it is an ordinary dense tensor that needs no gradient."""
    try:
        return None if type(tensor) is not Tensor or tensor.requires_grad else WeakTensor(tensor)
    except RuntimeError:  # it is sparse or nested, or has no storage
        return None
