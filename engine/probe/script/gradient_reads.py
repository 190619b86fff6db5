"""Guesses from the source whether a script reads `.grad`, which no hook can see."""

import ast
import functools
import linecache
import re

from ...records.base import Place

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_NOT_READS = re.compile(r"zero_grad|no_grad|enable_grad|set_grad|requires_grad|autograd|clip_grad")


@functools.lru_cache(maxsize=256)
def may_read_gradients(backward: Place | None, cleared: Place | None) -> bool:
    """Between that backward and that clearing. In doubt it may."""
    if backward is None:
        return True
    try:
        tree = ast.parse("".join(linecache.getlines(backward.file)))
    except (SyntaxError, ValueError):
        return True
    functions = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]

    def scope_of(place: Place) -> ast.AST:
        around = [f for f in functions if f.lineno <= place.line <= (f.end_lineno or 0)]
        return max(around, key=lambda function: function.lineno, default=tree)

    scope = scope_of(backward)
    if cleared is None or cleared.file != backward.file or scope_of(cleared) is not scope:
        return not tree.body or _mentions(list(ast.walk(tree)), set())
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
