"""Checksums what the models and the loss are given on each step, to compare two runs' batches.

A step's microbatches are run together, so they have the checksums of the full batch. This check is
awake on every step, so its usual way through is short, and the rest is done for many steps at once.
"""

import sys
from ctypes import string_at
from hashlib import blake2b
from itertools import groupby, repeat
from operator import add, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ....bounded import BoundedDict
from ....records.batches import CHECKSUM_BYTES, CHECKSUM_STEPS, BatchChecksums, Checksummed, Role
from ...script.arguments import positional_names
from ...tensors import fingerprints
from ...tensors.readable import dtype_name, is_plain, local, plain
from ...tensors.sampling import spread_sample
from ...training.batches import LoadedBatch
from ...training.check import Check
from ...training.context import Context
from ...training.events import Exit, LiveBackward, LossCall, ModuleCall

MAX_WHOLE_BYTES = 32 << 10  # a larger tensor stands as its sum and a sample
MAX_SUMMED_HOST_BYTES = 4 << 20  # and a still larger one on the CPU as the sample alone
SAMPLE_ELEMENTS = 1024
# With less to go on, a tensor could be found from its checksum by trying all that it may hold.
MIN_BYTES, MIN_FLOAT_BYTES = 128, 32
MAX_TENSORS = 12  # before one backward
MAX_KNOWN = 256  # modules, and batches that were fetched ahead
LABEL_NAMES = {"labels", "label", "targets", "target", "y"}
INPUT, SMALL_INPUT, LABELS, LATER, UNREAD = map(int, Role)
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NO_DATA = {type(None), bool, int, float, str, torch.nn.Parameter}
_LEAST_USUAL_BYTES = (MIN_BYTES, *repeat(16, UNREAD))  # by role; more than a scalar has

# The role, a place among the microbatch's tensors, the name, the dtype and the form.
Key = tuple[int, int, str, Any, str]
_UNREAD: Key = (UNREAD, 0, "", None, "")
_LOADED: Key = (LABELS, 0, "batch", None, "loaded")


class ChecksumCheck(Check):
    name = "batch checksums"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # Since the last backward: bytes, or a copy from a device that has yet to arrive.
        self._taken: dict[Key, Any] = {}
        self._has_copies = False
        self._arguments: dict[int, list[str]] = {}  # by module; none for one with no weights
        self._entry: int | None = None  # the model that a step's data goes to first
        self._loaded: BoundedDict[bytes, bytes] = BoundedDict(MAX_KNOWN)
        self._lacks_labels = True  # no call has shown any of late, as when the loss is by hand
        self._steps: list[dict[Key, blake2b]] = []  # still to be sent; they follow one another
        self._last_step = -1

    def batch_loaded(self, batch: LoadedBatch) -> None:
        """A loader's batch is known again by its first tensor, and then stands for the labels."""
        if self._lacks_labels:
            tensors = [plain(tensor) for _, tensor in fingerprints.tensors_of(batch.content)]
            contents = [_bytes(_stand_in(t)[0]) for t in tensors if t is not None and t.is_cpu]
            if contents and len(contents) == len(tensors):
                self._loaded[_digest(contents[0])] = _digest(b"".join(contents[1:]))

    def forward_began(self, call: ModuleCall) -> None:
        if not call.grad_enabled:
            return
        module = id(call.module)
        if not (names := self._arguments.get(module) or self._learn(call.module)):
            self._take_from_loss(call)
            return
        if call.keywords:
            names = [*names[: len(call.inputs) - len(call.keywords)], *call.keywords]
        role = LATER if self._taken or module != (self._entry or module) else INPUT
        for name, value in zip(names, call.inputs, strict=False):
            self._take(LABELS if name in LABEL_NAMES else role, name, value)
        if not self._entry and self._taken:
            self._entry = module

    def loss_computed(self, call: LossCall) -> None:
        if self._taken and getattr(call.loss, "requires_grad", False):
            self._take(LABELS, "target", call.arguments.get("target"))

    def backward_began(self, backward: LiveBackward) -> None:
        taken, self._taken = self._taken, {}
        if self._has_copies:
            self.context.later(self._add_copies, backward.facts.step, taken)
        else:
            self._add(backward.facts.step, taken)

    def model_deleted(self, model: Module) -> None:
        self._arguments.pop(id(model), None)

    def script_ended(self, ending: Exit) -> None:
        self._send()

    def _learn(self, module: Module) -> list[str]:
        if id(module) not in self._arguments:
            if len(self._arguments) >= MAX_KNOWN:
                self._arguments.clear()
            has_weights = next(Module.parameters(module), None) is not None
            self._arguments[id(module)] = positional_names(module, (MAX_TENSORS + 1) * has_weights)
        return self._arguments[id(module)]

    def _take_from_loss(self, call: ModuleCall) -> None:
        """A module with no weights may be a loss of the script's own, or only transform data."""
        if type(call.module).__module__ != torch.nn.CrossEntropyLoss.__module__:
            if any(type(value) is Tensor and value.grad_fn for value in call.inputs):
                for value in call.inputs:
                    self._take(LABELS, "target", value)

    def _take(self, role: int, name: str, value: Any) -> None:
        place = len(self._taken)
        try:  # the usual case
            if type(value) is Tensor and value.is_cpu and place < MAX_TENSORS:
                if _LEAST_USUAL_BYTES[role] <= value.nbytes <= MAX_WHOLE_BYTES:
                    if value.is_contiguous() and value.untyped_storage().data_ptr():
                        if not value.grad_fn:
                            key = role, place, name, value.dtype, "whole"
                            self._taken[key] = string_at(value.data_ptr(), value.nbytes)
                        return
        except RuntimeError:  # it is sparse or nested
            pass
        if type(value) not in _NO_DATA and place <= MAX_TENSORS:
            found = fingerprints.tensors_of(value, name)
            for path, tensor in found:
                if tensor.grad_fn is None and tensor.ndim:  # no activation, and no mere count
                    self._take_any(LABELS if path.endswith(".labels") else role, path, tensor)
            if not 0 < len(found) < fingerprints.MAX_TENSORS:
                self._taken[_UNREAD] = b""

    def _take_any(self, role: int, name: str, given: Tensor) -> None:
        tensor, taken = local(given), self._taken
        if tensor is None or not is_plain(tensor) or len(taken) >= MAX_TENSORS:
            taken[_UNREAD] = b""
            return
        least = MIN_FLOAT_BYTES if tensor.is_floating_point() else MIN_BYTES
        role = SMALL_INPUT if role == INPUT and tensor.nbytes < least else role
        values, form = _stand_in(tensor)
        self._has_copies |= not values.is_cpu
        content = _bytes(values) if values.is_cpu else self.context.to_host(values)
        taken[role, len(taken), name, tensor.dtype, form] = content

    def _add_copies(self, step: int, taken: dict[Key, Any]) -> None:
        arrived = {key: _bytes(got.values) for key, got in taken.items() if type(got) is not bytes}
        self._add(step, taken | arrived)

    def _add(self, step: int, taken: dict[Key, bytes]) -> None:
        if self._lacks_labels and taken:
            if any(key[0] == LABELS for key in taken):
                self._lacks_labels = False
            elif self._loaded and (rest := self._loaded.get(_digest(next(iter(taken.values()))))):
                taken[_LOADED] = rest
        steps = self._steps
        if step == self._last_step and steps:
            for key, content in taken.items():
                steps[-1].setdefault(key, blake2b()).update(content)
            return
        if len(steps) == CHECKSUM_STEPS or step != self._last_step + 1:
            self._send()
        steps.append(dict(zip(taken, map(blake2b, taken.values()), strict=True)))
        self._last_step = step

    def _send(self) -> None:
        step, keys = self._last_step + 1 - len(self._steps), list[Key]()
        for _, group in groupby(self._steps, tuple):
            alike = list(group)
            keys = sorted(alike[0], key=itemgetter(0, 1))
            if keys and keys[0][0] == INPUT:
                self.context.emit(BatchChecksums(step=step, tensors=_checksummed(keys, alike)))
            step += len(alike)
        if self._steps and min(map(len, self._steps)) > MAX_TENSORS:
            self.context.rest(sys.maxsize)  # its steps are many calls each, as episodes are
        self._steps.clear()
        self._lacks_labels = all(key[0] != LABELS or key is _LOADED for key in keys)
        if not keys or keys[0][0] > SMALL_INPUT:
            self._entry = None


def _checksummed(keys: list[Key], steps: list[dict[Key, blake2b]]) -> list[Checksummed]:
    """Each checksum covers the tensors before it too, which hides a small one behind them."""
    tensors, so_far = [], [b""] * len(steps)
    for key in keys:
        role, _, name, dtype, form = key
        digests = map(blake2b.digest, map(itemgetter(key), steps))
        so_far = list(map(blake2b.digest, map(blake2b, map(add, so_far, digests))))
        checksums = b"".join(map(itemgetter(slice(CHECKSUM_BYTES)), so_far))
        kind = dtype_name(dtype)
        tensors.append(Checksummed(role=role, name=name, dtype=kind, form=form, sums=checksums))
    return tensors


def _stand_in(tensor: Tensor) -> tuple[Tensor, str]:
    """What is checksummed in its place, and that form's name. A sum of whole numbers is exact on
    any device and sees a change anywhere, and the sample sees values that have only moved."""
    if tensor.nbytes <= MAX_WHOLE_BYTES:
        return tensor, "whole"
    words = tensor.detach().view(_WORDS[tensor.element_size()])
    sample = spread_sample(words, SAMPLE_ELEMENTS)
    order = "" if tensor.is_contiguous() else " by memory"
    if tensor.is_cpu and tensor.nbytes > MAX_SUMMED_HOST_BYTES:
        return sample, f"sampled{order}"
    return torch.cat([sample, words.sum(dtype=words.dtype).view(1)]), f"summed{order}"


def _bytes(tensor: Tensor) -> bytes:
    dense = tensor.contiguous()
    return string_at(dense.data_ptr(), dense.nbytes) if dense.data_ptr() else b""


def _digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=16).digest()
