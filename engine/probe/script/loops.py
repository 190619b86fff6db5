"""Tells how many loops a call is in, from the source of its callers."""

import ast
import functools

from .frames import live_frames
from .syntax import lines_of, parse

Stack = tuple[tuple[str, int], ...]  # the file and the line of each call

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def current_stack() -> Stack:
    """Up to the script's own module. Libraries count too, since the loop may be theirs."""
    stack = []
    for frame, line in live_frames():
        stack.append((frame.f_code.co_filename, line))
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            break
    return tuple(stack)


@functools.lru_cache(maxsize=64)
def loops_around(stack: Stack) -> int | None:
    """None if a file cannot be read. The head of a loop is not in that loop."""
    count = 0
    for file, line in stack:
        if not file.startswith("<"):
            if (tree := parse(file)) is None:
                return None
            count += sum(line in _repeated_lines(node) for node in ast.walk(tree))
    return count


def _repeated_lines(node: ast.AST) -> range:
    if isinstance(node, ast.For | ast.AsyncFor | ast.While):
        return range(node.body[0].lineno, lines_of(node.body[-1]).stop)
    if isinstance(node, _COMPREHENSIONS):
        return range(node.lineno, (node.end_lineno or node.lineno) + 1)
    return range(0)
