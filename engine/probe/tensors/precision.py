"""Whether torch's settings let a device round the factors of a float32 product, as TF32 does."""

from collections.abc import Iterable
from typing import Literal

import torch

from ..compat.features import find

Product = Literal["matmul", "conv", "rnn"]
PRODUCTS: tuple[Product, ...] = ("matmul", "conv", "rnn")
EPS = {"tf32": 2.0**-10, "bf16": 2.0**-7}


def product_format(devices: Iterable[torch.device], kinds: Iterable[Product] = PRODUCTS) -> str:
    """The coarsest that is allowed for those products: a key of `EPS`, or "" for float32 itself.

    The settings are believed even on hardware that lacks the format. Reading them starts no driver.
    """
    allowed = {_setting(device.type, kind) for device in set(devices) for kind in kinds}
    return max(allowed & EPS.keys(), key=EPS.__getitem__, default="")


def _setting(device: str, kind: Product) -> str:
    if device == "cuda":
        library = find("backends.cuda" if kind == "matmul" else "backends.cudnn")
    else:
        library = find("backends.mkldnn") if device in ("cpu", "xpu") else None
    if setting := getattr(getattr(library, kind, None), "fp32_precision", None):
        return str(setting)
    # Before torch 2.9, there are only these switches.
    if device == "cuda":
        return "tf32" if (library.matmul if kind == "matmul" else library).allow_tf32 else ""
    is_coarse = library and kind == "matmul" and torch.get_float32_matmul_precision() == "medium"
    return "bf16" if is_coarse else ""
