"""Finds a NaN in an evaluation that calls no loss function of torch's.

Outputs may be NaN on padded rows that nothing uses. So a pass counts only if a model gave nothing
but NaN in it, or if it left a NaN in a variable of the script's: in a loss, or in any number once
some output has had one.
"""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ....records.autograd import NonFinite
from ...compat import modules
from ...script import naming
from ...script.frames import user_frames, user_place
from ...script.variables import is_a, tensors_in, variables
from ...tensors.non_finite import level, summarize
from ...tensors.readable import FLOATING_TYPES, local
from ...training.events import ModuleCall
from .holdings import Holdings
from .reporter import MAX_SEARCHES, Reporter
from .source.no_graph import single_line
from .source.suspects import suspects_of_callable
from .unused import UnusedLosses, believable, weakly

# In the scheduler's units. A teacher or a policy runs with no grad on every step, hence the pace.
OUTPUT_COST, FREE_OUTPUTS = 0.5, 200
PASS_COST, FREE_PASSES = 4.0, 30
RESERVE = 10 * PASS_COST  # the reads within a pass leave this much for later passes
MAX_METRICS = 32  # a larger dict holds data
SHARE = 0.1
MAX_INPUTS = 4


@dataclass(slots=True)
class _Pass:
    when: tuple[int, int]
    reads_variables: bool
    were_nan: set[str] = field(default_factory=set)  # the variables, as it began
    are_nan: set[str] = field(default_factory=set)  # at some time since
    calls: int = 0
    only_nan: dict[int, bool] = field(default_factory=dict)  # by the id of a model


class EvaluationWatch:
    def __init__(self, reporter: Reporter, unused: UnusedLosses, holdings: Holdings) -> None:
        self._holdings = holdings
        self._reporter, self._context, self._unused = reporter, reporter.context, unused
        self._outputs = self._context.pace(share=SHARE, allowance=FREE_OUTPUTS * OUTPUT_COST)
        self._passes = self._context.pace(share=SHARE, allowance=FREE_PASSES * PASS_COST)
        self._pass: _Pass | None = None
        self._searches = 0

    def began(self) -> None:
        if self._holdings.has_bad_buffers:  # they have been reported, and explain any NaN here
            return
        reads_variables = self._passes.credit >= PASS_COST
        if reads_variables or self._outputs.credit >= OUTPUT_COST:
            self._pass = _Pass(self._reporter.now(), reads_variables)
        if self._pass and reads_variables:
            self._passes.spend(PASS_COST)
            self._read_variables(self._pass.were_nan.update)

    def forward_ended(self, call: ModuleCall, output: Any) -> None:
        model, current = call.module, self._pass
        if current is None or self._outputs.credit < OUTPUT_COST:
            return
        if not (modules.children(model) or modules.parameters(model)):
            return
        self._outputs.spend(OUTPUT_COST)
        current.calls += 1
        if current.reads_variables and self._is_time_to_read(current):
            self._passes.spend(PASS_COST)
            self._read_variables(current.are_nan.update)
        result = next((t for _, t in tensors_in({"output": output}) if _is_dense(t)), None)
        if result is None:
            return
        inputs = [given for given in call.inputs if _is_dense(given)][:MAX_INPUTS]
        peaks = result.amax(-1) if result.dim() > 1 else result  # a NaN wins, and a mask does not
        numbers = [peaks.isnan().sum(), *(given.amax() for given in inputs)]
        seen = NonFinite(phase="forward", certainty="unknown", place=user_place())
        held = (weakref.ref(model), weakly([result]), weakly(inputs))
        arrived = functools.partial(self._output_arrived, current, seen, held, peaks.numel())
        self._context.read_numbers(numbers, arrived)

    def _is_time_to_read(self, current: _Pass) -> bool:
        """A running sum may be local to a function that has returned by the end of the pass."""
        is_new = bool(self._unused.suspect) and current.are_nan <= current.were_nan
        is_due = current.calls >= 4 and current.calls.bit_count() == 1
        return (is_new or is_due) and self._passes.credit >= RESERVE

    def _output_arrived(
        self, current: _Pass, seen: NonFinite, held: Any, rows: int, numbers: list[float]
    ) -> None:
        model, bad_rows = held[0](), numbers[0]
        current.only_nan[id(model)] = current.only_nan.get(id(model), True) and bad_rows == rows
        if bad_rows and not self._unused.suspect:
            result, inputs = ([t for ref in refs if (t := ref()) is not None] for refs in held[1:])
            name = "a model" if model is None else naming.class_name(model)
            seen = replace(seen, op=f"the output of {name}")
            if self._searches < MAX_SEARCHES and self._reporter.can_search:
                self._searches += 1
                is_given = not all(peak < math.inf for peak in numbers[1:])
                seen = self._cause(seen, model, next(iter(result), None), inputs, is_given)
            self._unused.suspect = seen

    def _cause(
        self,
        seen: NonFinite,
        model: Module | None,
        result: Tensor | None,
        inputs: list[Tensor],
        is_given: bool,
    ) -> NonFinite:
        """Tensors that are late from an accelerator may have gone."""
        seen, search = replace(seen, output=summarize(result)), self._reporter.start_search()
        if result is not None and (traced := search.traced(result, seen)):
            return traced
        if is_given:
            given = next(filter(level, inputs), None)
            found = None if given is None else believable(search.constant(given, seen), given)
            return found or replace(seen, notes=["its input was not finite"])
        suspects = suspects_of_callable(model) if model is not None else ()
        return believable(single_line([s for s in suspects if not s.guarded], seen), result) or seen

    def ended(self) -> None:
        current, self._pass = self._pass, None
        if current and current.reads_variables:
            self._read_variables(functools.partial(self._judge, current))
        elif current:
            self._context.later(self._judge, current, set())

    def _judge(self, current: _Pass, are_nan: set[str]) -> None:
        suspect, self._unused.suspect = self._unused.suspect, None
        names = sorted((are_nan | current.are_nan) - current.were_nan)
        losses = [name for name in names if "loss" in name.lower()]
        if losses or (suspect and (names or any(current.only_nan.values()))):
            cause = suspect or NonFinite(phase="forward", certainty="unknown")
            notes = [f"the script's {name} is NaN" for name in (losses or names)[:1]]
            self._unused.add_evaluation(replace(cause, notes=cause.notes + notes), current.when)

    def _read_variables(self, then: Callable[[set[str]], None]) -> None:
        """`then` gets the names of those that hold a NaN and no graph."""
        found: set[str] = set()
        tensors: dict[str, Tensor] = {}
        for scope in _scopes():
            for name, value in _opened(scope):
                if is_a(value, float) and math.isnan(value):
                    found.add(name)
                elif type(value) is Tensor and not (value.dim() or value.requires_grad):
                    tensors.update({name: value} if _is_dense(value) else {})
        names = list(tensors)

        def arrived(numbers: list[float]) -> None:
            then(found | {name for name, n in zip(names, numbers, strict=True) if math.isnan(n)})

        self._context.read_numbers(list(tensors.values()), arrived)


def _opened(scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Variables, the last item of each list, and the entries of small dicts."""
    for name, value in scope.items():
        if type(value) is list and value:
            yield f"{name}[{len(value) - 1}]", value[-1]
        elif type(value) is dict and len(value) <= MAX_METRICS:
            yield from ((f"{name}[{k!r}]", v) for k, v in list(value.items()) if type(k) is str)
        else:
            yield name, value


def _scopes() -> list[dict[str, Any]]:
    """At the script's end it has no frames, but its globals remain."""
    main = getattr(sys.modules.get("__main__"), "__dict__", {})
    return [variables(frame) for frame in user_frames()] or [dict(main)]


def _is_dense(value: Any) -> bool:
    tensor = local(value)
    is_plain = tensor is value and tensor is not None and tensor.layout is torch.strided
    return (
        is_plain
        and value.dtype in FLOATING_TYPES
        and value.is_floating_point()
        and value.numel() > 0
    )
