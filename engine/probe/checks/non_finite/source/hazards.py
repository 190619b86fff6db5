"""Tells which expressions in the source can make a NaN or Inf."""

import ast
from dataclasses import dataclass

from ....graph.ops import SINGULAR, names
from ....script.syntax import call_name, dotted

_BOUNDING_CALLS = frozenset({"clamp", "clamp_min", "clip", "max", "maximum", "softplus"})
# Norms and products fail only in backward, or on huge values.
_FAILING_CALLS = (SINGULAR - {"norm", "dist", "cdist", "pdist", "prod", "cumprod", "atan2"}) | {
    *("divide", "true_divide", "power", "arccos", "arcsin", "arctanh", "corrcoef", "cov", "inv"),
    *("inverse", "logdet", "half", "kl_div"),
}
_DIVISIONS = frozenset({"div", "divide", "true_divide"})
_NEVER_NEGATIVE = names("""
    abs square sqrt exp relu sigmoid softmax softplus norm vector_norm dist cdist std var
""")
_KEEPS_SIGN = names("sum mean amax detach float view reshape unsqueeze")


@dataclass(frozen=True)
class Hazard:
    op: str
    operand: ast.expr | None  # the divisor or argument that it fails on


def hazard(node: ast.expr) -> Hazard | None:
    """The op at the top of this expression, if it can make a NaN or Inf from ordinary values."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.FloorDiv):
        return Hazard("div", node.right)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
        return None if _is_whole(node.right) else Hazard("pow", node.left)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):  # 0 * inf
        return Hazard("mul", None) if literal(node.left) or literal(node.right) else None
    if not isinstance(node, ast.Call):
        return None
    name = call_name(node).rstrip("_")
    receiver = node.func.value if isinstance(node.func, ast.Attribute) else None
    module = dotted(receiver) if receiver else None
    if name == "mean" and isinstance(receiver, ast.Subscript):  # a selection may be empty
        return Hazard(name, None) if isinstance(receiver.slice, ast.Compare | ast.Name) else None
    if name not in _FAILING_CALLS or module == "math":  # `math` raises instead
        return None
    if name in ("pow", "power") and node.args and _is_whole(node.args[-1]):
        return None
    if name in _DIVISIONS:
        return Hazard("div", node.args[-1] if node.args else None)
    is_function = module in ("torch", "np", "numpy", "F", None) and node.args
    return Hazard(name, node.args[0] if is_function else receiver)


def _is_whole(node: ast.expr) -> bool:
    value = node.value if isinstance(node, ast.Constant) else None
    return isinstance(value, int | float) and value == int(value)


def is_guarded(risk: Hazard) -> bool:
    """Its operand is kept from the values that the op fails on, as by `x.clamp_min(eps)`.

    `x + 1e-8` keeps a divisor from zero. A log or a root is safe only if `x` cannot be negative.
    """
    operand = risk.operand
    if isinstance(operand, ast.BinOp) and isinstance(operand.op, ast.Add):
        sides = (operand.left, operand.right)
        return any(map(_is_offset, sides)) and (risk.op == "div" or _is_never_negative(operand))
    if isinstance(operand, ast.Call) and call_name(operand) == "sqrt":
        inner = hazard(operand)
        return inner is not None and is_guarded(Hazard(risk.op, inner.operand))
    if isinstance(operand, ast.Call) and call_name(operand) in _BOUNDING_CALLS:
        return call_name(operand) != "max" or dotted(operand.func) == "max"
    return False


def fails_only_in_backward(risk: Hazard) -> bool:
    """As the root of a sum of squares does, at zero."""
    return risk.op == "sqrt" and risk.operand is not None and _is_never_negative(risk.operand)


def _is_offset(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) or "eps" in (dotted(node) or "").lower()


def _is_never_negative(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        if isinstance(node.op, ast.Pow):
            return getattr(node.right, "value", None) == 2
        if isinstance(node.op, ast.Mult) and ast.dump(node.left) == ast.dump(node.right):
            return True
        both = _is_never_negative(node.left) and _is_never_negative(node.right)
        return both and isinstance(node.op, ast.Add | ast.Mult | ast.Div)
    if not isinstance(node, ast.Call):
        return _is_offset(node)
    name = call_name(node)
    if name in _KEEPS_SIGN and isinstance(node.func, ast.Attribute):
        is_function = dotted(node.func.value) in ("torch", "np", "numpy") and node.args
        return _is_never_negative(node.args[0] if is_function else node.func.value)
    is_square = name == "pow" and bool(node.args) and getattr(node.args[-1], "value", None) == 2
    return is_square or name in _NEVER_NEGATIVE


def literal(node: ast.expr) -> str | None:
    """For `float("nan")`, `math.inf` and the like: "mask" if it is -inf, and otherwise "value"."""
    if isinstance(node, ast.IfExp):
        return literal(node.body) or literal(node.orelse)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return literal(node.operand) and "mask"
    text = ""
    if isinstance(node, ast.Attribute):
        text = node.attr
    elif isinstance(node, ast.Call) and call_name(node) == "float" and node.args:
        text = str(getattr(node.args[0], "value", "")).lower()
    return {"nan": "value", "inf": "value", "-inf": "mask"}.get(text)
