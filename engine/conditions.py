"""Conditions such as `grad_norm > 10 or loss > 5`. They are parsed, never executed."""

import ast
import keyword
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .records.base import Record
from .records.evaluations import TRAINING_SPLIT, EvaluationPass
from .records.loop import Backward, Logged, ManualUpdate, Step

NAMES = ("loss", "grad_norm", "grad_norm_before_clip", "delta_norm", "saved_bytes", "lr", "step")
EVALUATION_LOSS = "eval_loss"  # that of the latest evaluation, unless the script logs this name
_COMPARISONS: dict[type, Callable[[float, float], bool]] = {
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
Values = Mapping[str, float | None]


class ConditionError(ValueError):
    """Says what is wrong with a condition, in words for the user."""


def parse_condition(text: str, on_nan: bool | None = None) -> Callable[[Values], bool]:
    """A comparison with a missing value is false. One with a NaN is `on_nan`, if that is given."""
    try:
        return _test(ast.parse(text.strip(), mode="eval").body, on_nan)
    except ConditionError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError):
        raise ConditionError(f"{text!r} is not a condition such as 'grad_norm > 10'") from None


def names_in(text: str) -> list[str]:
    """Those in a valid condition."""
    nodes = ast.walk(ast.parse(text.strip(), mode="eval"))
    comparisons = (node for node in nodes if isinstance(node, ast.Compare))
    terms = (_term(side) for node in comparisons for side in (node.left, *node.comparators))
    return sorted({term for term in terms if isinstance(term, str)})


def logged_names(text: str) -> list[str]:
    """Those in a valid condition that only the script's own logging, or an evaluation, can give."""
    return [name for name in names_in(text) if name not in NAMES]


def spelling(logged: str) -> str:
    """How a condition names a logged value: `val/top-1` is `val_top_1`, and `5th` is `_5th`."""
    name = re.sub(r"\W", "_", logged)
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"


def measured(record: Backward | Step | ManualUpdate) -> Values:
    """What a record gives of `NAMES`."""
    if isinstance(record, ManualUpdate):
        return {"delta_norm": record.delta_norm}
    shared = {"step": record.step, "loss": record.loss, "grad_norm": record.grad_norm}
    if isinstance(record, Backward):
        return {**shared, "saved_bytes": record.saved_bytes}
    shared["grad_norm_before_clip"] = record.grad_norm_before_clip
    return {**shared, "delta_norm": record.delta_norm, "lr": next(iter(record.lrs), None)}


class LoggedValues:
    """Reads the other names' values from the records of one process."""

    def __init__(self, logged: Iterable[str] = ()) -> None:
        self.names = set(map(spelling, logged))  # those that the script has logged so far

    def read(self, record: Record) -> dict[str, float]:
        if isinstance(record, Logged):
            news = {spelling(name): value for name, value in record.values.items()}
            self.names.update(news)
            return {name: value for name, value in news.items() if name not in NAMES}
        if isinstance(record, EvaluationPass) and record.loss is not None:
            is_other = EVALUATION_LOSS in self.names or record.name == TRAINING_SPLIT
            return {} if is_other else {EVALUATION_LOSS: record.loss}
        return {}


def _test(node: ast.expr, on_nan: bool | None) -> Callable[[Values], bool]:
    if isinstance(node, ast.BoolOp):
        parts = [_test(value, on_nan) for value in node.values]
        join = all if isinstance(node.op, ast.And) else any
        return lambda values: join(part(values) for part in parts)
    if not isinstance(node, ast.Compare) or any(type(op) not in _COMPARISONS for op in node.ops):
        raise SyntaxError
    terms = [_term(term) for term in (node.left, *node.comparators)]
    comparisons = [_COMPARISONS[type(op)] for op in node.ops]

    def compare(comparison: Callable[[float, float], bool], left: float, right: float) -> bool:
        if on_nan is not None and (math.isnan(left) or math.isnan(right)):
            return on_nan
        return comparison(left, right)

    def holds(values: Values) -> bool:
        sides: list[Any] = [values.get(t) if isinstance(t, str) else t for t in terms]
        return None not in sides and all(map(compare, comparisons, sides, sides[1:]))

    return holds


def _term(node: ast.expr) -> str | float:
    if name := _name(node):
        return name
    try:
        return float(ast.literal_eval(node))
    except (TypeError, ValueError):
        raise SyntaxError from None


def _name(node: ast.expr) -> str | None:
    """`val/loss` is `val_loss`. Between two names of ours it is a division, which is refused."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        left, right = _name(node.left), _name(node.right)
        return f"{left}_{right}" if left and right and not {left, right} <= {*NAMES} else None
    return node.id if isinstance(node, ast.Name) else None
