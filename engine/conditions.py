"""Break conditions such as `grad_norm > 10 or loss > 5`. They are parsed, never executed."""

import ast
import keyword
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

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


def parse_condition(text: str) -> Callable[[Values], bool]:
    """A comparison with a missing value is false."""
    try:
        return _test(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, OverflowError):
        raise ConditionError(f"{text!r} is not a condition such as 'grad_norm > 10'") from None


def logged_names(text: str) -> list[str]:
    """Those in a valid condition that only the script's own logging, or an evaluation, can give."""
    nodes = ast.walk(ast.parse(text.strip(), mode="eval"))
    comparisons = (node for node in nodes if isinstance(node, ast.Compare))
    terms = (_term(side) for node in comparisons for side in (node.left, *node.comparators))
    return sorted({term for term in terms if isinstance(term, str) and term not in NAMES})


def spelling(logged: str) -> str:
    """How a condition names a logged value: `val/top-1` is `val_top_1`, and `5th` is `_5th`."""
    name = re.sub(r"\W", "_", logged)
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"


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
