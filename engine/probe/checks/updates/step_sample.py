"""Reads an optimizer before and after one step, and turns that into what an oracle takes."""

import functools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ....oracles.arrays import Array
from ....oracles.base import GRAD, WEIGHT, Inputs
from ....oracles.comparison import Observed
from ....oracles.matching import COUNT_NAMES, Match, Unmatched
from ....oracles.rounding import PRECISIONS, Precision, Rounded, coarsest
from ...compat.tensors import local_shard
from ...tensors.host import joined
from ...tensors.memory_order import dims_by_memory
from ...tensors.readable import dtype_name
from ...tensors.sampling import (
    SAMPLE_ELEMENTS,
    Gather,
    Rows,
    Stride,
    Ticket,
    local_real,
)
from .rows import Batch, Number, Row, Side, noted, resolved

_SCALAR_STATE = ("step", "eta", "mu", "mu_product")  # a 0-dim weight's moments look just like them
_SELF_UPDATING = ("k", "weight_sum", "lr_max")  # settings that schedule-free steps advance
_BORROWED = ("lr", "weight_decay", "momentum", "betas", "eps")
MAX_ELEMENTS = 10_000  # of all samples together: the oracle needs about 250 bytes for each
FEWEST_ELEMENTS = 8  # of one parameter
MAX_OTHER_GROUPS = 16  # each is a few trials of the oracle


class StepSample:
    """Call `before` for each chosen parameter and `close_before`, then the same for after."""

    def __init__(self, optimizer: Any, match: Match, count: int = 1) -> None:
        """`count` is the number of parameters that will be read."""
        self.match = match
        self._size = max(FEWEST_ELEMENTS, min(SAMPLE_ELEMENTS, MAX_ELEMENTS // count))
        self.rows: list[Row] = []
        self._gather = Gather()
        self._views: dict[str, list[tuple[Side, torch.Tensor]]] = {}  # by key, until gathered
        self.grad_scale: float | None = None  # if the gradients were read while still scaled
        self._settings: dict[int, dict[str, Any]] = {}
        # Shallow copies, looked into only to explain a mismatch.
        self._groups = [{**group, "params": None} for group in optimizer.param_groups]
        self._defaults = dict(getattr(optimizer, "defaults", {}))
        self._settings_after: dict[int, dict[str, Any]] = {}
        self._tensor_betas: set[int] = set()
        self._before: list[torch.Tensor] = []
        self._before_buckets = 0
        self._watch_meddling = not match.known

    def before(
        self, optimizer: Any, param: int, group: int, tensor: torch.Tensor, chance: random.Random
    ) -> None:
        assert tensor.grad is not None
        if getattr(tensor, "placements", None) != getattr(tensor.grad, "placements", None):
            raise Unmatched("a gradient is sharded otherwise than its weight")
        if tensor.is_cpu and tensor.layout == torch.strided and _is_shared(tensor):
            raise Unmatched("its weights are in shared memory, where other processes may write")
        weight, grad = _elements(tensor), _elements(tensor.grad)
        if weight.layout != torch.strided or not (grad.is_sparse or grad.layout == torch.strided):
            raise Unmatched("sparse weights and compressed gradients are not checked")
        if not weight.numel():
            return
        if group not in self._settings:
            self._settings[group] = self._read_settings(optimizer, group)
        dims = None if grad.is_sparse else dims_by_memory(weight)
        shape = [weight.shape[dim] for dim in dims] if dims else weight.shape
        selection = Rows(grad, chance) if grad.is_sparse else Stride.over(shape, chance, self._size)
        row = Row(
            param,
            group,
            weight.data_ptr(),
            tuple(weight.shape),
            tensor.dim() > 1,
            dtype_name(weight.dtype),
            weight.device.type,
            _precision(weight.dtype),
            selection,
            dims,
        )
        self._sample(row, row.before, GRAD, grad)
        self._sample(row, row.before, WEIGHT, weight)
        self._read_state(optimizer, row, row.before, tensor)
        self.rows.append(row)

    def close_before(self) -> None:
        self._before = self._copies()
        self._before_buckets = len(self._before)

    def after(self, optimizer: Any, row: Row, tensor: torch.Tensor) -> None:
        self._sample(row, row.after, WEIGHT, _elements(tensor))
        self._read_state(optimizer, row, row.after, tensor)
        if self._watch_meddling:
            if tensor.grad is not None:
                self._sample(row, row.after, GRAD, _elements(tensor.grad))
            if row.group not in self._settings_after:
                self._settings_after[row.group] = self._read_settings(optimizer, row.group)

    def close_after(self) -> list[torch.Tensor]:
        """What `batches` needs on the host."""
        tensors, self._before = [*self._before, *self._copies()], []
        for row in self.rows:
            if isinstance(row.selection, Rows):
                row.selection.close()
        return tensors

    def _copies(self) -> list[torch.Tensor]:
        """One key's samples lie side by side, so that a slice is all of them for a batch."""
        gather, self._gather = self._gather, Gather()
        for key, views in self._views.items():
            for side, view in views:
                side.samples[key] = gather.add(view)
        self._views.clear()
        return gather.tensors()

    def _read_settings(self, optimizer: Any, group: int) -> dict[str, Any]:
        settings = self.match.settings(optimizer.param_groups[group], vars(optimizer))
        betas = settings.get("betas")
        if isinstance(betas, tuple | list) and any(isinstance(b, torch.Tensor) for b in betas):
            self._tensor_betas.add(group)
        return {key: noted(value, self._gather) for key, value in settings.items()}

    def _read_state(self, optimizer: Any, row: Row, side: Side, tensor: torch.Tensor) -> None:
        match = self.match
        state = optimizer.state.get(tensor)
        if state and not isinstance(state, Mapping):
            raise Unmatched("its state is not a dict for each parameter")
        for stored, value in (state or {}).items():
            key = match.state_key(stored)
            if key not in match.oracle.state and not match.registered:
                if match.rewritten:
                    raise Unmatched(f"no oracle covers its state {stored}")
            elif _is_moment(key, value, tensor):
                self._sample(row, side, key, _elements(value))
            elif isinstance(number := noted(value, self._gather), int | float | Number):
                side.numbers[key] = number
            elif value is not None:
                raise Unmatched(f"its state {stored} is not element-wise")
        if match.rewritten and "step" not in side.numbers:
            holders = {**vars(optimizer), **optimizer.param_groups[row.group]}
            if name := next((name for name in COUNT_NAMES if _is_count(holders.get(name))), None):
                side.numbers["step"] = noted(holders[name], self._gather)

    def _sample(self, row: Row, side: Side, key: str, tensor: torch.Tensor) -> None:
        if tensor.shape != row.shape:
            raise Unmatched(f"the shape of a {key} is not its parameter's")
        if (precision := _precision(tensor.dtype)) is not row.precision:
            row.precision = coarsest((row.precision, precision))
        if not tensor.is_sparse:
            ordered = tensor.permute(row.dims) if row.dims else tensor
            self._views.setdefault(key, []).append((side, row.selection.view(ordered)))
        elif isinstance(row.selection, Rows):
            side.samples[key] = row.selection.add_sparse(tensor, self._gather)
        else:
            raise Unmatched(f"its {key} is sparse, and the gradient is not")

    def kernel(self, group: int) -> list[str]:
        return [key for key in ("fused", "foreach") if self._groups[group].get(key)]

    def is_aliased(self, row: Row) -> bool:
        return any(other is not row and other.address == row.address for other in self.rows)

    def other_settings(self, group: int, names: Sequence[str]) -> dict[str, dict[str, Any]]:
        """Settings that a faulty step may have used in place of this group's, by whose they are."""
        nearest = sorted(range(len(self._groups)), key=lambda other: other not in (0, group - 1))
        sources = {f"group {names[i]}'s": self._groups[i] for i in nearest[:MAX_OTHER_GROUPS]}
        sources["the default"] = self._defaults
        if "initial_lr" in self._groups[group]:
            sources["the initial"] = {"lr": self._groups[group]["initial_lr"]}
        return {
            whose: {key: source[key] for key in _BORROWED if _is_plain(source.get(key))}
            for whose, source in sources.items()
        }

    def batches(self, arrays: Sequence[Array]) -> Iterator[Batch]:
        """Rows that share their group, dtype and counts go to the oracle together."""
        old, new = arrays[: self._before_buckets], arrays[self._before_buckets :]
        alike: dict[Any, list[Row]] = {}
        for row in self.rows:
            for side, values in ((row.before, old), (row.after, new)):
                side.numbers = {k: resolved(v, values) for k, v in side.numbers.items()}
            key = (
                (row.group, row.dtype, row.precision, isinstance(row.selection, Rows)),
                (self.match.known or row.is_matrix, *row.before.samples, None, *row.after.samples),
                (*row.before.numbers.items(), None, *row.after.numbers.items()),
            )
            alike.setdefault(key, []).append(row)
        for rows in alike.values():
            yield Batch(rows, self._observed(rows, old, new))

    def _observed(self, rows: list[Row], old: Sequence[Array], new: Sequence[Array]) -> Observed:
        first = rows[0]
        before: dict[str, Any] = {}
        terms = None
        for key in first.before.samples:
            before[key], count = _joined([row.before for row in rows], key, old, first.precision)
            if count is not None:
                terms = count if terms is None else terms + count
        after = {
            key: _joined([row.after for row in rows], key, new, first.precision)[0].value
            for key in first.after.samples
        }
        settings = {key: resolved(v, old) for key, v in self._settings[first.group].items()}
        grad, meddled = before.pop(GRAD), ""
        kept = after.pop(GRAD, None)  # absent if step() cleared it
        is_intact = kept is not None and kept.allclose(grad.value, 0, 0, equal_nan=True)
        if self._watch_meddling and not (self.grad_scale or is_intact):
            meddled = "changes the gradients inside step()"
        for key, value in self._settings_after.get(first.group, {}).items():
            if key not in _SELF_UPDATING and resolved(value, new) != settings[key]:
                raise Unmatched(f"it changes its {key} inside step()")
        if self.grad_scale is not None:
            grad = grad / self.grad_scale
        inputs = Inputs(
            weight=before.pop(WEIGHT),
            grad=grad,
            state={**before, **first.before.numbers},
            settings=settings,
            is_matrix=first.is_matrix,
            terms=terms,
            tensor_betas=first.group in self._tensor_betas,
        )
        return Observed(inputs, {**after, **first.after.numbers}, meddled)


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    found = local_real(tensor)
    if found is None:
        kind = type(tensor).__name__
        raise Unmatched(f"the elements of a {kind} cannot be read, or its memory has been freed")
    return found


@functools.cache
def _precision(dtype: torch.dtype) -> Precision:
    if dtype_name(dtype) not in PRECISIONS:
        raise Unmatched(f"there is no tolerance for {dtype_name(dtype)}")
    return PRECISIONS[dtype_name(dtype)]


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, int | float)


def _is_shared(tensor: torch.Tensor) -> bool:
    return local_shard(tensor) is None and tensor.is_shared()


def _is_moment(key: str, value: Any, param: torch.Tensor) -> bool:
    if not isinstance(value, torch.Tensor) or value.shape != param.shape:
        return False
    return param.numel() > 1 or key not in _SCALAR_STATE


def _is_count(value: Any) -> bool:
    return isinstance(value, int | float) or (
        isinstance(value, torch.Tensor) and value.numel() == 1
    )


def _joined(
    sides: list[Side], key: str, arrays: Sequence[Array], precision: Precision
) -> tuple[Rounded, Array | None]:
    """The samples end to end and, of a sparse tensor, how many entries make up each element."""
    tickets: list[Any] = [side.samples[key] for side in sides]
    if isinstance(tickets[0], Ticket):
        return Rounded(joined(tickets, arrays), 0.0, precision), None
    total, magnitude, terms = (joined(part, arrays) for part in zip(*tickets, strict=True))
    return Rounded(total, precision.eps * magnitude * (terms - 1).relu(), precision), terms
