"""Guesses from the source whether a script reads `.grad`, which no hook can see."""

import ast
import functools
import re

from ...records.base import Place
from . import syntax

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_NOT_READS = re.compile(r"zero_grad|no_grad|enable_grad|set_grad|requires_grad|autograd|clip_grad")


@functools.lru_cache(maxsize=256)
def may_read_gradients(backward: Place | None, cleared: Place | None) -> bool:
    """Between that backward and that clearing. In doubt it may."""
    tree = syntax.parse(backward.file) if backward else None
    if backward is None or tree is None:
        return True
    functions = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]
    scope = syntax.scope_at(backward.file, backward.line)
    if cleared is None or scope is None or syntax.scope_at(cleared.file, cleared.line) is not scope:
        return _mentions(list(ast.walk(tree)), set())
    end = cleared.line if cleared.line > backward.line else float("inf")
    between = [n for n in ast.walk(scope) if backward.line <= getattr(n, "lineno", 0) <= end]
    readers = {f.name for f in functions if f is not scope and _mentions(list(ast.walk(f)), set())}
    return _mentions(between, readers)


def _mentions(nodes: list[ast.AST], readers: set[str]) -> bool:
    """A `.grad`, or a call of a function that reads one or is named after gradients."""
    if any(isinstance(node, ast.Attribute) and node.attr == "grad" for node in nodes):
        return True
    callees = (node.func for node in nodes if isinstance(node, ast.Call))
    names = (getattr(callee, "attr", None) or getattr(callee, "id", "") for callee in callees)
    return any(
        name in readers or ("grad" in name and not _NOT_READS.search(name)) for name in names
    )


@functools.lru_cache(maxsize=256)
def copy_of_gradients(backward: Place | None) -> Place | None:
    """The line in that file which writes a `.grad` over something else, if there is just one."""
    tree = syntax.parse(backward.file) if backward else None
    if backward is None or tree is None:
        return None
    lines = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and syntax.call_name(node) == "copy_" and node.args:
            target, value = node.func, node.args[0]
        elif isinstance(node, ast.Assign) and not isinstance(node.targets[0], ast.Name):
            target, value = node.targets[0], node.value
        else:
            continue
        written, read = ast.unparse(target), ast.unparse(value)
        if re.search(r"\.grad\b", read) and ".grad" not in written and written not in read:
            lines.add(node.lineno)
    return Place(file=backward.file, line=lines.pop()) if len(lines) == 1 else None
