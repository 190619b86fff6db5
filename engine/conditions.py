"""Break conditions such as `grad_norm > 10 or loss > 5`. They are parsed, never executed."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

NAMES = ("loss", "grad_norm", "grad_norm_before_clip", "delta_norm", "saved_bytes", "lr", "step")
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


def parse_condition(text: str) -> Callable[[Values], bool]:
    """A comparison with a missing value is false."""
    try:
        return _test(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, OverflowError):
        raise ConditionError(f"{text!r} is not a condition such as 'grad_norm > 10'") from None


def _test(node: ast.expr) -> Callable[[Values], bool]:
    if isinstance(node, ast.BoolOp):
        parts = [_test(value) for value in node.values]
        join = all if isinstance(node.op, ast.And) else any
        return lambda values: join(part(values) for part in parts)
    if not isinstance(node, ast.Compare) or any(type(op) not in _COMPARISONS for op in node.ops):
        raise SyntaxError
    terms = [_term(term) for term in (node.left, *node.comparators)]
    comparisons = [_COMPARISONS[type(op)] for op in node.ops]

    def holds(values: Values) -> bool:
        sides: list[Any] = [values.get(t) if isinstance(t, str) else t for t in terms]
        return None not in sides and all(map(operator.call, comparisons, sides, sides[1:]))

    return holds


def _term(node: ast.expr) -> str | float:
    if isinstance(node, ast.Name):
        if node.id not in NAMES:
            raise ConditionError(
                f"unknown name {node.id!r}: a condition can use {', '.join(NAMES)}"
            )
        return node.id
    try:
        return float(ast.literal_eval(node))
    except (TypeError, ValueError):
        raise SyntaxError from None
