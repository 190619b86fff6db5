"""The private place at which accelerate, and so Trainer, clips by norm."""

import functools
import sys

from .imports import after_import
from .patches import Observer, Patches

_MODULE, _CLIP = "accelerate.accelerator", "_clip_grad_norm_dtensor_aware"


def observe_accelerate_clip(patches: Patches, observer: Observer) -> None:
    """The arguments are the accelerator, a list of parameters and the limit. A release without
    this method calls torch's `clip_grad_norm_`, which is seen anyway."""

    def observe() -> None:
        accelerator = getattr(sys.modules[_MODULE], "Accelerator", None)
        if hasattr(accelerator, _CLIP):
            patches.observe(accelerator, _CLIP, observer)

    after_import(_MODULE, functools.partial(patches.guard.enter, observe))
