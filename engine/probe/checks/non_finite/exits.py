"""Finds the NaN that made a script stop before its backward pass.

A script may also stop for another reason while it holds masks or NaN labels. So only two things
count: a loss that no backward has seen, and a tensor that was being checked on the failing line.
"""

import ast
import functools
import re
import sys
from collections.abc import Iterator
from types import TracebackType

from torch import Tensor

from ....records.autograd import NonFinite
from ...compat import nodes
from ...graph.walk import walk
from ...script import syntax
from ...script.frames import Frames, frames_of, users
from ...script.variables import tensors_in, variables
from ...tensors.non_finite import level, looks_like_mask
from .losses import LossSearch
from .reporter import Reporter

_TESTS = re.compile(r"isnan|isfinite|isinf")
_TESTER_NAMES = re.compile(r"(^|_)(nans?|(non)?finite)(_|$)")
_OPS_THAT_RAISE = re.compile(r"(binary_cross_entropy|multinomial|cholesky|svd|eigh)\(")


def look(reporter: Reporter, traceback: TracebackType | None, first_new_node: int) -> None:
    frames = frames_of(traceback)
    tensor = _culprit(frames, first_new_node)
    if tensor is None:
        return
    loop = reporter.loop
    cause = NonFinite(phase="forward", certainty="unknown", culprit="outside")
    if edge := nodes.edge_of(tensor):
        work = LossSearch(functools.partial(reporter.start_search, frames=frames), reporter.failed)
        work.search([tensor], walk([edge[0]]).nodes, None)
        work.close()
        cause = work.cause or cause
    else:
        search = reporter.start_search(frames=frames)
        cause = search.traced(tensor, cause) or search.constant(tensor, cause)
    if loop.step_looks_complete:
        reporter.send(cause, loop.step + 1, 0, "exit", [])
    else:
        reporter.send(cause, loop.step, loop.microbatch, "exit", [])


def _culprit(frames: Frames, first_new_node: int) -> Tensor | None:
    """`frames` are those of the traceback, and empty for a script that ran to its end."""
    if not frames:
        main = getattr(sys.modules.get("__main__"), "__dict__", {})
        losses = {name: value for name, value in main.items() if "loss" in name.lower()}
        return _newest(t for _, t in tensors_in(losses) if _is_unseen_loss(t, first_new_node))
    held = [t for frame, _ in users(frames) for _, t in tensors_in(variables(frame))]
    loss = _newest(tensor for tensor in held if _is_unseen_loss(tensor, first_new_node))
    return loss if loss is not None else _being_checked(frames, first_new_node)


def _number(tensor: Tensor) -> int:
    edge = nodes.edge_of(tensor)
    return -1 if edge is None else nodes.number(edge[0])


def _newest(tensors: Iterator[Tensor]) -> Tensor | None:
    return max(tensors, key=_number, default=None)


def _is_unseen_loss(tensor: Tensor, first_new_node: int) -> bool:
    if _number(tensor) < first_new_node or tensor.numel() != 1:
        return False
    return bool(level(tensor)) and not looks_like_mask(tensor)


def _being_checked(frames: Frames, first_new_node: int) -> Tensor | None:
    frame, line = frames[0]
    held = variables(frame)
    if not frame.f_globals.get("__name__", "").startswith("torch.distributions"):
        words = set(re.findall(r"\w+", _failed_test(frame.f_code.co_filename, line)))
        held = {name: value for name, value in held.items() if name in words}
    bad = (t for _, t in tensors_in(held) if level(t) and not looks_like_mask(t))
    return _newest(t for t in bad if _number(t) >= first_new_node or _number(t) < 0)


def _failed_test(file: str, line: int) -> str:
    """The source of the test for NaN that this line is the outcome of; empty if there is none."""
    scope = syntax.scope_at(file, line)
    around = [s for s, _ in syntax.statements(scope) if line in syntax.lines_of(s)] if scope else []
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
