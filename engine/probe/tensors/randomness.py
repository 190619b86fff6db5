"""Keeps the script's random numbers as they would have been, while its code runs an extra time."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator

import torch

from ..compat import accelerator


@contextlib.contextmanager
def random_states_kept(generators: Iterable[torch.Generator] = ()) -> Iterator[None]:
    """Those of Python, numpy, torch and the accelerator, and of any further generators."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
        kind = accelerator.kind()
        backend = torch.get_device_module(kind)
        # Asking a device that the script has not used would start its driver.
        in_use = kind != "cpu" and getattr(backend, "is_initialized", backend.is_available)()
        devices = list(range(backend.device_count())) if in_use else []
        with torch.random.fork_rng(devices, device_type=kind):
            yield
