"""`--trace-step`: checks the result of every op, and remembers which op spoiled each tensor."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ....records.autograd import NonFinite
from ...compat.compiler import is_dynamo_loaded, running_eagerly
from ...compat.modes import DispatchMode
from ...compat.schemas import arguments_of
from ...compat.tracebacks import set_traceback
from ...graph.ops import FILLS, op_of_aten
from ...tensors.non_finite import Level, level, looks_like_mask, summarize
from ...tensors.readable import floating

MAX_SPOILED_TENSORS = 20_000
MAX_DESCRIBED_ORIGINS = 2_000  # describing costs several passes over each tensor
MAX_COPIED_ELEMENTS = 1 << 24  # of an input that the op is about to overwrite

_CONSTANTS = FILLS | {
    "full",
    "full_like",
    "new_full",
    "scalar_tensor",
    "lift_fresh",
    "constant_pad_nd",
}
_OVERWRITES = frozenset({"copy", "fill", "zero", "uniform", "normal", "bernoulli", "set", "resize"})
# In training, batch norm writes these and makes no use of them. Its schema says neither.
_STATISTICS = ("running_mean", "running_var")

Argument = tuple[str, Any, Any]  # its name, itself, and its value before the op


@dataclass(frozen=True)
class Spoiler:
    """Where a tensor's bad values come from."""

    cause: NonFinite | None  # None if they were there before the step
    order: int
    level: Level
    is_mask: bool = False
    is_blank: bool = False  # never initialised
    earlier: Tensor | None = None  # the tensor that brought them into the step


class OpTrace(DispatchMode):
    """`locate` adds to a cause where the script now is."""

    supports_higher_order_operators = True

    def __init__(
        self,
        locate: Callable[[NonFinite, bool], NonFinite],
        fail: Callable[[Exception], None],
    ) -> None:
        super().__init__()
        self.active = False
        self._locate, self._fail = locate, fail
        self._sources: dict[StorageWeakRef, Spoiler] = {}
        self._origins = 0
        self._stance = ExitStack()

    def start(self) -> None:
        self.push_beneath()
        self.active = True
        self.run_eagerly()

    def run_eagerly(self) -> None:
        """Compiled code would hide its ops."""
        if self.active and is_dynamo_loaded():
            with suppress(RuntimeError):  # refused within a compiled region
                self._stance.enter_context(running_eagerly())

    def stop(self) -> None:
        self.active = False
        self.remove()
        self._stance.close()

    def source(self, value: Any) -> Spoiler | None:
        tensor = floating(value)
        return None if tensor is None else self._sources.get(_storage(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = None
        try:
            if self.active and getattr(func, "namespace", "") == "aten":
                inputs = _inputs(func, args, kwargs)
        except Exception as error:
            self._give_up(error)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if inputs is not None:  # the traceback is to end at the script's call, as it would
                set_traceback(error, None)
            raise
        try:
            if inputs is not None:
                self._check(func, inputs, args[0] if result is None and args else result)
        except Exception as error:
            self._give_up(error)
        return result

    def _give_up(self, error: Exception) -> None:
        self.active = False
        self._fail(error)

    def _check(self, func: Any, inputs: list[Argument], result: Any) -> None:
        op = op_of_aten(func.overloadpacket.__name__)
        if func.is_view and op != "lift_fresh":
            return
        statistics = [item for item in inputs if item[0] in _STATISTICS and _trains(op, inputs)]
        inputs = [item for item in inputs if not (statistics and item[0] in _STATISTICS)]
        for _, buffer, before in statistics:
            if (reached := level(buffer)) and not level(before):
                self._keep(buffer, self._source_of(op, inputs, buffer, reached))
        outputs = _leaves(result)
        one_by_one = func.__name__.startswith(("_foreach", "_fused"))
        for position, output in enumerate(outputs):
            tensor = floating(output)
            if tensor is None:
                continue
            if "empty" in op:
                blank = NonFinite(phase="forward", certainty="exact", op=op)
                self._keep(tensor, Spoiler(self._locate(blank, False), 0, Level.NAN, is_blank=True))
            elif reached := level(tensor):
                own = (
                    []
                    if op == "lift_fresh"
                    else _unpacked(inputs, position if one_by_one else None)
                )
                self._keep(tensor, self._source_of(op, own, tensor, reached))

    def _keep(self, tensor: Tensor, source: Spoiler) -> None:
        if len(self._sources) >= MAX_SPOILED_TENSORS:
            alive = [item for item in self._sources.items() if not item[0].expired()]
            self._sources = dict(alive[-MAX_SPOILED_TENSORS // 2 :])
        self._sources[_storage(tensor)] = source

    def _source_of(
        self, op: str, inputs: list[Argument], output: Tensor, reached: Level
    ) -> Spoiler:
        bad = [
            self._inherited(given, found) for _, given, value in inputs if (found := level(value))
        ]
        worst = max(
            bad, key=lambda s: (not s.is_blank, s.level, not s.is_mask, -s.order), default=None
        )
        numbers = [v for _, _, v in inputs if isinstance(v, float) and not math.isfinite(v)]
        is_written = op in _CONSTANTS and (numbers or op == "lift_fresh")
        if (
            worst
            and not (worst.is_mask and reached > worst.level)
            and not (is_written and worst.is_blank)
        ):
            return worst
        self._origins += 1
        is_mask = reached == Level.INF and bool(is_written or numbers) and looks_like_mask(output)
        cause = NonFinite(phase="forward", certainty="exact", op=op)
        if worst or is_mask:
            cause = replace(cause, culprit="mask")
        elif is_written:
            cause = replace(cause, culprit="data", phase="input", op=None)
        if self._origins <= MAX_DESCRIBED_ORIGINS:
            summaries = (summarize(value, name) for name, _, value in inputs)
            cause = replace(cause, output=summarize(output), inputs=[s for s in summaries if s])
        in_graph = any(isinstance(given, Tensor) and given.requires_grad for _, given, _ in inputs)
        return Spoiler(self._locate(cause, in_graph), self._origins, reached, is_mask)

    def _inherited(self, given: Tensor, found: Level) -> Spoiler:
        known = self.source(given)
        if known is None:
            is_mask = looks_like_mask(given) and not given.requires_grad
            return Spoiler(None, 0, found, is_mask, earlier=given)
        return Spoiler(
            known.cause, known.order, found, known.is_mask, known.is_blank, known.earlier
        )


def _leaves(result: Any) -> list[Any]:
    is_many = isinstance(result, list | tuple)
    return [leaf for part in result for leaf in _leaves(part)] if is_many else [result]


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _inputs(func: Any, args: Any, kwargs: Any) -> list[Argument]:
    """Each argument that the op reads."""
    overwrites = op_of_aten(func.overloadpacket.__name__) in _OVERWRITES
    found = []
    for position, argument in enumerate(arguments_of(func)):
        given = args[position] if position < len(args) else kwargs.get(argument.name)
        written = argument.alias_info is not None and argument.alias_info.is_write
        if not (written and (overwrites or argument.kwarg_only)):
            may_change = written or argument.name in _STATISTICS
            found.append((argument.name, given, _copied(given) if may_change else given))
    return found


def _trains(op: str, inputs: list[Argument]) -> bool:
    """Some forms of batch norm say so in their name, and take no flag."""
    flags = (value for name, value, _ in inputs if name in ("training", "train"))
    return bool(next(flags, "_no_" not in op))


def _copied(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    tensor = floating(value)
    if tensor is None or tensor.numel() > MAX_COPIED_ELEMENTS and not level(tensor):
        return None
    return tensor.clone()


def _unpacked(inputs: list[Argument], position: int | None) -> list[Argument]:
    """Lists are opened; a foreach op reads one position of each."""
    found = []
    for name, given, value in inputs:
        if not isinstance(given, list | tuple):
            found.append((name, given, value))
        else:
            pairs = list(zip(given, value, strict=True))
            chosen = pairs if position is None else pairs[position : position + 1]
            found += [(name, *pair) for pair in chosen]
    return found
