"""Imitates TF32 on any CPU: the factors of a float32 product keep only 10 bits."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# The positions of each product's factors.
FACTORS = {aten.mm: (0, 1), aten.bmm: (0, 1), aten.addmm: (1, 2), aten.convolution: (0, 1)}


def rounded(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.contiguous().view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)


class _Products(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        factors = FACTORS.get(func.overloadpacket, ())
        args = [rounded(arg) if index in factors else arg for index, arg in enumerate(args)]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def precision(settings, value):
    before, settings.fp32_precision = settings.fp32_precision, value
    try:
        yield
    finally:
        settings.fp32_precision = before


@contextlib.contextmanager
def tf32(declared=True):
    """`declared`: torch's setting says so too, as it does where TF32 is real."""
    with precision(torch.backends.mkldnn.matmul, "tf32" if declared else "none"), _Products():
        yield
