"""Reads the user's source: its scopes, its loops, and what writes each variable."""

import ast
import functools
import linecache
import os
import re
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

ScopeNode = ast.Module | ast.FunctionDef
_GROWING_METHODS = frozenset({"append", "extend", "insert", "appendleft"})
_FILE_NAME = "<script>"
_QUIET = ("ignore", None, Warning, re.compile(_FILE_NAME), 0)
_started_at = time.time()


@dataclass(frozen=True)
class Write:
    statement: ast.stmt
    value: ast.expr
    line: int  # from which the variable holds the value
    replaces: bool  # nothing of the old value stays
    block: range  # the lines that are reached only through this statement
    position: int | None = None  # in a tuple that is unpacked


def note_start() -> None:
    """Files that change from now on are not read."""
    global _started_at
    _started_at = time.time()
    parse.cache_clear()


@functools.lru_cache(maxsize=16)
def parse(file: str) -> ast.Module | None:
    """None for a file that was edited during the run, since it is not the code that is running."""
    try:
        if os.path.getmtime(file) > _started_at:
            return None
        tree = _parse_quietly("".join(linecache.getlines(file)))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
    return tree if tree.body else None


def _parse_quietly(source: str) -> ast.Module:
    """The script has been warned of its own syntax already. `catch_warnings` would make Python
    forget which warnings it has shown, and so show them again."""
    filters: Any = warnings.filters
    filters.insert(0, _QUIET)
    try:
        return ast.parse(source, _FILE_NAME)
    finally:
        filters.remove(_QUIET)


def lines_of(node: ast.stmt) -> range:
    decorators = getattr(node, "decorator_list", [])
    start = min(part.lineno for part in [node, *decorators])
    return range(start, (node.end_lineno or node.lineno) + 1)


def scope_at(file: str, line: int) -> ScopeNode | None:
    tree = parse(file)
    if tree is None:
        return None
    around = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and line in lines_of(n)]
    return max(around, key=lambda node: node.lineno) if around else tree


def statements(scope: ast.AST) -> Iterator[tuple[ast.stmt, range]]:
    """Each statement of one scope, with the lines from it to the end of its block."""
    for field in ("body", "handlers", "orelse", "finalbody"):
        block = getattr(scope, field, [])
        for statement in block:
            yield statement, range(statement.lineno, block[-1].end_lineno + 1)
            if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                for inner, lines in statements(statement):
                    always_runs = isinstance(statement, ast.With) and inner in statement.body
                    yield (
                        inner,
                        range(lines.start, block[-1].end_lineno + 1) if always_runs else lines,
                    )


def statement_at(scope: ScopeNode, line: int) -> ast.expr | None:
    """The expression of the simple statement on that line."""
    around = (s for s, _ in statements(scope) if line in lines_of(s) and not hasattr(s, "body"))
    return getattr(next(around, None), "value", None)


def loops_at(scope: ScopeNode, line: int) -> list[range]:
    loops = (lines_of(s) for s, _ in statements(scope) if isinstance(s, ast.For | ast.While))
    return [lines for lines in loops if line in lines]


def dotted(node: ast.expr) -> str | None:
    """`self.target` for that expression; None if it is more than a name."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (owner := dotted(node.value)):
        return f"{owner}.{node.attr}"
    return None


def call_name(call: ast.Call) -> str:
    function = call.func
    return function.attr if isinstance(function, ast.Attribute) else dotted(function) or ""


def writes(scope: ScopeNode, name: str) -> list[Write]:
    found = []
    for statement, block in statements(scope):
        end = statement.lineno if isinstance(statement, ast.For) else statement.end_lineno
        for value, replaces, position in _written(statement, name):
            found.append(Write(statement, value, end or 0, replaces, block, position))
    return found


def _written(statement: ast.stmt, name: str) -> Iterator[tuple[ast.expr, bool, int | None]]:
    if isinstance(statement, ast.Assign):
        for target in statement.targets:
            yield from _bound(target, statement.value, name)
    elif isinstance(statement, ast.AnnAssign) and statement.value:
        yield from _bound(statement.target, statement.value, name)
    elif isinstance(statement, ast.For):
        if any(dotted(n) == name for n in ast.walk(statement.target) if isinstance(n, ast.Name)):
            yield statement.iter, True, None
    elif isinstance(statement, ast.AugAssign) and _container(statement.target) == name:
        operation = ast.BinOp(statement.target, statement.op, statement.value)
        yield ast.copy_location(operation, statement), False, None
    elif isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        method = call_name(call)
        if (method.endswith("_") or method in _GROWING_METHODS) and _container(call) == name:
            yield call, False, None


def _bound(
    target: ast.expr, value: ast.expr, name: str
) -> Iterator[tuple[ast.expr, bool, int | None]]:
    if isinstance(target, ast.Tuple | ast.List):
        paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
        for position, part in enumerate(target.elts):
            if paired and isinstance(value, ast.Tuple):
                yield from _bound(part, value.elts[position], name)
            else:
                yield from ((v, replaces, position) for v, replaces, _ in _bound(part, value, name))
    elif _container(target) == name:
        yield value, dotted(target) == name, None


def _container(node: ast.expr) -> str | None:
    """The variable that `x[0]`, `x.data` or `x.mul_(2).add_(1)` writes into."""
    while True:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            node = node.func.value
        elif (
            isinstance(node, ast.Subscript)
            or isinstance(node, ast.Attribute)
            and node.attr == "data"
        ):
            node = node.value
        else:
            return dotted(node)
