"""Shows what memory an operation takes, and what is freed with no help from the collector."""

import contextlib
import gc

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Temporaries(TorchDispatchMode):
    """Notes the largest new storage, and the largest input that a reduction would have to copy."""

    def __init__(self, tensor):
        super().__init__()
        self.own, self.largest_bytes = tensor.untyped_storage().data_ptr(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        storages = [t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)]
        sizes = [storage.nbytes() for storage in storages if storage.data_ptr() != self.own]
        if "aminmax" in func.__name__ and not args[0].is_contiguous():
            sizes.append(args[0].nbytes)
        self.largest_bytes = max([self.largest_bytes, *sizes])
        return result


@contextlib.contextmanager
def collector_off():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
