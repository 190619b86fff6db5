"""Reads what a training loop does by hand to its gradients and weights, after its backward."""

import ast

from .....records.base import Place
from ....script import syntax
from ....script.frames import place_at
from . import hazards
from .slicing import Suspect

_HARMLESS_CALLS = ("print", "range", "zip", "len", "enumerate")


def suspects_after(backward: Place | None, until: Place | None = None) -> list[Suspect]:
    """The ops that can fail, from the backward call to `until` or else to the end of its loop.

    Empty unless each is part of an in-place write, and no helper could hide another.
    """
    if backward is None or (until and until.file != backward.file):
        return []
    scope = syntax.scope_at(backward.file, backward.line)
    if scope is None or not (loops := syntax.loops_at(scope, backward.line)):
        return []
    lines = range(backward.line + 1, until.line if until else loops[-1].stop)
    found = []
    for statement, _ in syntax.statements(scope):
        if statement.lineno not in lines or hasattr(statement, "body") or _is_print(statement):
            continue
        for node in ast.walk(statement):
            is_helper = isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
            if is_helper and ast.unparse(node).partition("(")[0] not in _HARMLESS_CALLS:
                return []
            if isinstance(node, ast.AugAssign):
                node = ast.BinOp(node.target, node.op, node.value)
            hazard = hazards.hazard(node) if isinstance(node, ast.expr) else None
            if hazard is None or isinstance(hazard.operand, ast.Constant):
                continue
            if not _writes_in_place(statement):
                return []
            place = place_at(backward.file, statement.lineno)
            found.append(Suspect("op", place, hazard.op, hazards.is_guarded(hazard)))
    return found


def _is_print(statement: ast.stmt) -> bool:
    call = getattr(statement, "value", None)
    return isinstance(call, ast.Call) and syntax.call_name(call) == "print"


def _writes_in_place(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return getattr(statement.targets[0], "attr", None) in ("data", "grad")
    call = getattr(statement, "value", None)
    is_method = isinstance(call, ast.Call) and syntax.call_name(call).endswith("_")
    return is_method or isinstance(statement, ast.AugAssign)
