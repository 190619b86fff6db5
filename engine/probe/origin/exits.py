"""Finds the NaN that made a script stop before its backward pass.

A script may also stop for another reason while it holds masks or NaN labels. So only two things
count: a loss that no backward has seen, and a tensor that was being checked on the failing line.
"""

import functools
import linecache
import re
import sys
from collections import Counter
from collections.abc import Iterator
from types import TracebackType

from torch import Tensor

from ...records.autograd import NonFinite
from ..frames import variables
from . import nodes
from .passes import Pass
from .reporter import Reporter
from .source.outside import Frames, frames_of, users
from .source.variables import tensors_in
from .values import Level, level, looks_like_mask

CHECK_LINES = 8  # from a script's test for NaN down to its `raise`
# These ops raise on a NaN themselves.
_CHECKS = re.compile(
    r"nan|finite|isinf|binary_cross_entropy\(|multinomial|cholesky|svd|eigh|linalg", re.IGNORECASE
)


def look(reporter: Reporter, traceback: TracebackType | None, first_new_node: int) -> None:
    frames = frames_of(traceback)
    tensor = _culprit(frames, first_new_node)
    if tensor is None:
        return
    probe, clock = reporter.probe, reporter.probe.clock
    probe.connect()
    probe.tracks.settle()  # which names the modules, if no backward has yet
    cause = NonFinite(phase="forward", certainty="unknown", culprit="outside")
    if edge := nodes.edge_of(tensor):
        work = Pass(functools.partial(reporter.inquire, frames=frames), Counter(), reporter.failed)
        work.blame_loss([tensor], nodes.walk([edge[0]]), None)
        work.close()
        cause = work.cause or cause
    else:
        inquiry = reporter.inquire(frames=frames)
        cause = inquiry.traced(tensor, cause) or inquiry.constant(tensor, cause)
    if clock.step_looks_complete:
        reporter.send(cause, clock.step + 1, 0, "exit", [])
    else:
        reporter.send(cause, clock.step, clock.microbatch, "exit", [])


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
    return -1 if edge is None else edge[0]._sequence_nr()


def _newest(tensors: Iterator[Tensor]) -> Tensor | None:
    return max(tensors, key=_number, default=None)


def _is_unseen_loss(tensor: Tensor, first_new_node: int) -> bool:
    if _number(tensor) < first_new_node or tensor.numel() != 1:
        return False
    return bool(level(tensor)) and not looks_like_mask(tensor)


def _being_checked(frames: Frames, first_new_node: int) -> Tensor | None:
    frame, line = frames[0]
    file = frame.f_code.co_filename
    own_line = linecache.getline(file, line)
    is_raise = re.search(r"\b(raise|exit|quit)\b", own_line) is not None
    first = max(line - CHECK_LINES, frame.f_code.co_firstlineno) if is_raise else line
    text = "".join(linecache.getline(file, n).partition("#")[0] for n in range(first, line + 1))
    validates = frame.f_globals.get("__name__", "").startswith("torch.distributions")
    if not validates and not _CHECKS.search(text):
        return None
    words = set(re.findall(r"\w+", text))
    named = {n: value for n, value in variables(frame).items() if n in words or validates}
    bad = [t for _, t in tensors_in(named) if level(t) and not looks_like_mask(t)]
    fresh = [t for t in bad if _number(t) >= first_new_node or _number(t) < 0]
    return _newest(
        t for t in fresh if level(t) == Level.NAN or "nan" not in text.lower() or "inf" in text
    )
