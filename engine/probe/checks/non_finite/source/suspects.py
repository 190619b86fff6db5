"""The suspects behind a variable, a line or a function."""

import sys
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any

from torch import nn

from .....records.base import Place
from ....script import syntax
from ....script.frames import place_at
from ....script.variables import MISSING, variables
from .slicing import Invocation, Scope, Slicer, Suspect

_UNKNOWN = frozenset({Suspect("unknown")})


def in_loop(frames: Iterable[tuple[FrameType, int]]) -> bool:
    for frame, line in frames:
        scope = syntax.scope_at(frame.f_code.co_filename, line)
        if scope is not None and syntax.loops_at(scope, line):
            return True
    return False


def suspects_of_variable(frames: list[tuple[FrameType, int]], name: str) -> frozenset[Suspect]:
    """`name` is a variable of the first frame; the others are its callers."""
    frame, line = frames[0]
    file = frame.f_code.co_filename
    node = syntax.scope_at(file, line)
    if node is None:
        return _UNKNOWN
    scope = Scope(file, node, frame.f_globals, variables(frame), line, in_loop(frames[1:]))
    return Slicer().variable(scope, name, line).suspects


def suspects_of_line(
    place: Place, frames: list[tuple[FrameType, int]], modules: list[nn.Module]
) -> frozenset[Suspect]:
    """For a line in a live frame, or in a function that has returned, such as a module's."""
    node = syntax.scope_at(place.file, place.line)
    statement = None if node is None else syntax.statement_at(node, place.line)
    scope = None
    for index, (frame, line) in enumerate(frames):
        file = place_at(frame.f_code.co_filename, 0).file
        if file == place.file and syntax.scope_at(file, line) is node and node is not None:
            each_step = in_loop(frames[index + 1 :])
            scope = Scope(file, node, frame.f_globals, variables(frame), line, each_step)
            break
    namespaces = (vars(m) for m in list(sys.modules.values()) if type(m) is ModuleType)
    namespaces_in_use = (*(frame.f_globals for frame, _ in frames), *namespaces)
    names = next((n for n in namespaces_in_use if n.get("__file__") == place.file), None)
    if node is None or statement is None or (scope is None and names is None):
        return _UNKNOWN
    if scope is None:
        owners = [m for m in modules if not type(m).__module__.startswith("torch.")]
        scope = Scope(
            place.file, node, names or {}, {"self": owners[-1]} if owners else {}, None, True
        )
    return Slicer().expression(scope, statement, statement.lineno).suspects


def suspects_of_callable(callee: Any) -> frozenset[Suspect]:
    """What could have spoiled the result of a function or module that was given finite values."""
    return Slicer(strict=True).invocation(callee, MISSING, Invocation(each_step=True)).suspects
