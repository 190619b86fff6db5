"""What a healthy step holds on to until its update: references, within a budget."""

from collections.abc import Iterable
from ctypes import string_at
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from ...records.base import Place
from ..compat.tensors import version
from ..script.variables import MISSING, is_a
from ..tensors.readable import is_plain
from ..tensors.weak import WeakTensor
from ..training.events import BackwardFacts
from .models import BufferCopy, Model
from .slots import SCALARS, Path, Slots, slots_in, value_now
from .variables import Tokens

# Of one step. What is over it is referred to weakly, and is there if the script or its graph still
# holds it.
MAX_HELD_BYTES = 32 << 20
# A tensor from a DataLoader's worker takes a file descriptor, so further ones are copied.
MAX_SHARED_TENSORS = 16
ARGUMENTS, TARGETS = "arguments", "targets"  # roots, beside those of `variables.py`

Held = list[tuple[Path, Any, int | None]]  # with a tensor's version, where it could be written to


class Mark(NamedTuple):
    """The moment of a call at which a replay can begin: the first for each batch."""

    site: Place | None
    random: list[bytes]  # the state of torch's generator on the CPU, and then on the device
    tokens: Tokens | None  # if it was surveyed


class Call(NamedTuple):
    model: Model
    is_training: bool | None
    grad_enabled: bool
    first_node: int
    held: Held  # its arguments, the volatile slots at a mark, and the targets of losses since
    buffers: list[BufferCopy]  # at the model's first call since the mark
    mark: Mark | None


@dataclass(slots=True)
class Microbatch:
    """The calls that led to one backward."""

    step: int
    calls: list[Call]
    facts: BackwardFacts | None  # None if the script ended before the backward
    updates: int  # the run's optimizer steps before it
    evidence: list[Any] = field(default_factory=list)  # of a loss that is not finite


class Holder:
    def __init__(self) -> None:
        self.room_bytes = MAX_HELD_BYTES
        self.is_within_budget = True
        self._shared = 0
        self._overwritten: set[Path] = set()  # the script writes to these within a step

    def start_again(self) -> None:
        self.room_bytes, self._shared, self.is_within_budget = MAX_HELD_BYTES, 0, True

    def hold(self, held: Held, root: tuple[Any, ...], values: Iterable[tuple[Any, Any]]) -> None:
        """Adds each value to `held`, under `root` and its key. The usual tensor is kept short."""
        for key, value in values:
            path = (*root, key)
            try:
                if type(value) is Tensor:
                    if not value.is_leaf:
                        continue
                    room = self.room_bytes - value.nbytes
                    is_shared = value.is_cpu and value.untyped_storage().is_shared()
                    if room >= 0 and not (is_shared or path in self._overwritten):
                        held.append((path, value, version(value)))
                        self.room_bytes = room
                        continue
            except RuntimeError:  # it is sparse, or was made in inference mode
                pass
            if type(value) in SCALARS or is_a(value, Tensor):
                self.hold_carefully(held, path, value)
                continue
            for inner, item in slots_in({"": {0: value}}):
                self.hold_carefully(held, path + inner[2:], item)

    def hold_carefully(self, held: Held, path: Path, value: Any) -> None:
        value = MISSING if is_a(value, Parameter) else value_now(value)
        if not isinstance(value, Tensor):
            if value is not MISSING:
                held.append((path, value, None))
        elif value.nbytes > self.room_bytes:
            self.is_within_budget = False
            if path not in self._overwritten:
                held.append((path, WeakTensor(value), None))
        else:
            self.room_bytes -= value.nbytes
            is_shared = value.is_cpu and value.untyped_storage().is_shared()
            self._shared += is_shared
            is_too_many = is_shared and self._shared > MAX_SHARED_TENSORS
            if is_too_many or path in self._overwritten or value.is_inference():
                held.append((path, value.clone(), None))
            else:
                held.append((path, value, version(value)))

    def learn(self, calls: Iterable[Call]) -> None:
        """From now on, what has been written to since it was held is copied."""
        for path, value, then in (entry for call in calls for entry in call.held):
            if then is not None and version(value) != then:
                self._overwritten.add(path)


def still_there(held: Held) -> Slots:
    """Less what has been freed or written to."""
    found = {}
    for path, value, then in held:
        if type(value) is WeakTensor:
            if (value := value()) is None:
                continue
        elif isinstance(value, Tensor) and not (is_plain(value) and then in (None, version(value))):
            continue
        found[path] = value
    return found


def random_states(device: torch.device | None) -> list[bytes]:
    """A device keeps its generator's state on the host, so this launches nothing. A tensor that
    outlived this call would show in the script's profile of its memory."""
    states = [torch.default_generator.get_state()]
    if device and device.type not in ("cpu", "meta"):
        if read := getattr(torch.get_device_module(device), "get_rng_state", None):
            states.append(read(device))
    return [string_at(state.data_ptr(), state.nbytes) for state in states]
