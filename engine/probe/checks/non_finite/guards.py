"""Reads how a script tests for NaN itself, and what it does on finding one."""

import ast
import functools
import re
import sys
from collections.abc import Iterable

from ....records.base import Place
from ...script import syntax
from ...script.frames import Frames

_TESTS = re.compile(r"isnan|isfinite|isinf|\b([\w.()]+) != \1|[<>=] .*\binf\b")
_TESTER_NAMES = re.compile(r"(^|_)(nans?|(non)?finite)(_|$)")
_OPS_THAT_RAISE = re.compile(r"(binary_cross_entropy|multinomial|cholesky|svd|eigh)\(")
_PLAIN_EXITS = re.compile(r"((sys\.)?exit|quit|raise SystemExit)(\((0|.*\))?\))?")


def _guards(tree: ast.AST | None) -> list[ast.If]:
    branches = (node for node in ast.walk(tree) if isinstance(node, ast.If)) if tree else ()
    return [branch for branch in branches if _TESTS.search(ast.unparse(branch.test))]


@functools.lru_cache(maxsize=256)
def has_test(file: str) -> bool:
    tree = syntax.parse(file)
    calls = ast.walk(tree) if tree else ()
    names = (syntax.call_name(call) for call in calls if isinstance(call, ast.Call))
    return any(_TESTS.search(n) or _TESTER_NAMES.search(n) for n in names) or bool(_guards(tree))


@functools.lru_cache(maxsize=256)
def early_returns(file: str, first_line: int) -> frozenset[int]:
    """The lines at which the function that begins there may return on a test for NaN."""
    scope = syntax.scope_at(file, first_line)
    if not isinstance(scope, ast.FunctionDef):
        return frozenset()
    lines: set[int] = set()
    for guard in _guards(scope):
        if isinstance(guard.body[-1], ast.Return):
            lines.update(syntax.lines_of(guard.body[-1]))
        elif "backward" in ast.unparse(guard):  # it trains only if the test is passed
            lines.update(range(guard.lineno, syntax.lines_of(scope).stop))
    return frozenset(lines)


def leaves_loop(places: Iterable[Place | None]) -> bool:
    """A test for NaN, in the main file or in one of theirs, ends a loop instead of skipping on."""
    main = getattr(sys.modules.get("__main__"), "__dict__", {}).get("__file__")
    for file in {place.file for place in places if place} | ({main} if main else set()):
        for guard in _guards(syntax.parse(file)):
            last, scope = guard.body[-1], syntax.scope_at(file, guard.lineno)
            if isinstance(last, ast.Break | ast.Return) and scope:
                if syntax.loops_at(scope, guard.lineno):
                    return True
    return False


def _around(file: str, line: int) -> tuple[syntax.ScopeNode | None, list[ast.stmt]]:
    """The scope of a line and the statements that hold it, outermost first."""
    scope = syntax.scope_at(file, line)
    statements = syntax.statements(scope) if scope else ()
    return scope, [statement for statement, _ in statements if line in syntax.lines_of(statement)]


def is_plain_exit(frames: Frames) -> bool:
    """It is the way in which the script always ends, as `sys.exit(main())` is."""
    if len(frames) > 2:  # a helper has ended it, rather than the module or its main function
        return False
    for frame, line in frames:
        _, around = _around(frame.f_code.co_filename, line)
        if not around or (
            frame is frames[0][0] and not _PLAIN_EXITS.fullmatch(ast.unparse(around[-1]))
        ):
            return False
        blocks = (block for block in around[:-1] if not isinstance(block, ast.With))
        if not all(isinstance(b, ast.If) and "__name__" in ast.unparse(b.test) for b in blocks):
            return False
    return True


def failed_test(file: str, line: int) -> str:
    """The source of the test for NaN that this line is the outcome of; empty if there is none."""
    scope, around = _around(file, line)
    if not around or hasattr(around[-1], "body"):
        return ""
    text = ast.unparse(around[-1])
    if _OPS_THAT_RAISE.search(text):
        return text
    if isinstance(around[-1], ast.Assert):
        tests = [ast.unparse(around[-1].test)]
    elif re.match(r"raise\b|(sys\.)?exit\(|quit\(", text):
        if isinstance(scope, ast.FunctionDef) and _TESTER_NAMES.search(scope.name):
            return ast.unparse(scope)
        tests = [ast.unparse(s.test) for s in around[-2:] if isinstance(s, ast.If)]
    else:
        return ""
    return " ".join(filter(_TESTS.search, tests))
