"""Finds out whether a function rounds its products, which makes it a staircase at small steps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat.modes import DispatchMode
from ...tensors.precision import EPS, Product, product_format

# Parts of the names of ops.
_KINDS: dict[str, Product] = {
    **dict.fromkeys(("mm", "matmul", "linear", "attention"), "matmul"),
    **dict.fromkeys(("rnn", "lstm", "gru"), "rnn"),
    "convolution": "conv",
}


class _Float32Products(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kinds: set[Product] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(_is_float32, args)):
            words = func.overloadpacket.__name__.split("_")
            for part, kind in _KINDS.items():
                if any(word.endswith(part) for word in words):
                    self.kinds.add(kind)
        return func(*args, **(kwargs or {}))


def _is_float32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float32, torch.complex64)


def product_eps(inputs: Sequence[Tensor], run: Callable[[], Any]) -> float:
    """0 if `run` keeps the precision of its dtypes. It is called only if that is in doubt."""
    devices = [tensor.device for tensor in inputs]
    if not product_format(devices):
        return 0.0
    seen = _Float32Products()
    with seen.while_unobserved():
        run()
    if any(
        map(_is_float32, inputs)
    ):  # it refused float64, as a kernel that no mode sees into would
        seen.kinds.add("matmul")
    return EPS.get(product_format(devices, seen.kinds), 0.0)
