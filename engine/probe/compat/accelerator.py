"""The accelerator's streams and events. Before torch 2.7, only each kind's own module has them."""

import contextlib
from typing import Any

import torch

from .features import find

_IS_GENERIC = hasattr(torch, "accelerator") and hasattr(torch.Stream, "__enter__")


def kind() -> str:
    """Such as "cuda", or "cpu" where this torch has no accelerator."""
    current = torch.accelerator.current_accelerator if _IS_GENERIC else find("_C._get_accelerator")
    return getattr(current(), "type", "cpu")


def is_available() -> bool:
    return kind() != "cpu" and torch.get_device_module(kind()).is_available()


def current_stream(device: torch.device) -> Any:
    """None if the device has no streams."""
    if device.type == "cpu" or device.type != kind():
        return None
    module = torch.accelerator if _IS_GENERIC else torch.get_device_module(device)
    return module.current_stream(device) if hasattr(module, "current_stream") else None


def on_stream(stream: Any) -> contextlib.AbstractContextManager[Any]:
    if stream is None:
        return contextlib.nullcontext()
    return stream if _IS_GENERIC else torch.get_device_module(stream.device).stream(stream)


def timed_event(stream: Any) -> Any:
    """It is recorded on the stream now."""
    if _IS_GENERIC:
        event = torch.Event(stream.device, enable_timing=True)
    else:
        event = torch.get_device_module(stream.device).Event(enable_timing=True)
    event.record(stream)
    return event
