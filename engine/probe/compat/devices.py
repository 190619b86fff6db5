"""The private places at which a request for a device passes, for `--device` to redirect."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from .features import Feature, find, private
from .imports import after_import
from .patches import Patches

parse_to = private("_C._nn._parse_to", Feature.REDIRECTION)  # what `Module.to` asks
_deserializers = private("serialization._package_registry", Feature.OPTIONAL)
when_cuda_starts = private("cuda._lazy_call", Feature.OPTIONAL, lambda action: action())
_FIRST_DESERIALIZER = 1  # torch's own for the CPU has priority 10, and that for CUDA 20


def calls_that_leave_modes() -> list[tuple[Any, str]]:
    """A function mode holds for one thread, and is set aside while it handles `backward`."""
    calls = [(threading.Thread, "_bootstrap_inner"), (torch.autograd, "_engine_run_backward")]
    return [(owner, name) for owner, name in calls if hasattr(owner, name)]


def with_default_device_class(action: Callable[[Any], None]) -> None:
    """Gives `action` the class behind `with torch.device(...)`, once torch has loaded it."""
    after_import("torch.utils._device", lambda: action(find("utils._device.DeviceContext")))


def restore_storages_with(patches: Patches, restore: Callable[[Any, str], Any]) -> None:
    if _deserializers is not None:  # a copy, so that undoing the patches takes our entry away
        patches.set(torch.serialization, "_package_registry", [*_deserializers])
    torch.serialization.register_package(_FIRST_DESERIALIZER, lambda _: None, restore)
