"""Tells whether a NaN or Inf made the script stop, and finds one that no backward has seen.

A script may also stop for another reason while it holds masks or NaN labels. So only two things
count: a loss that no backward has seen, and a tensor that was being checked on the failing line.
"""

import re
import sys
from collections.abc import Iterator

from torch import Tensor

from ...compat import nodes
from ...script.frames import Frames, frames_of, users
from ...script.variables import tensors_in, variables
from ...tensors.non_finite import level, looks_like_mask
from ...training.events import Exit
from . import guards
from .reporter import REPEAT, Reporter
from .unused import UnusedLosses, cause_of


def judge(reporter: Reporter, unused: UnusedLosses, ending: Exit) -> bool:
    """True if the script has died of a bad value."""
    if ending.was_stopped or reporter.tainted:
        return False
    frames = frames_of(ending.traceback)
    frames = [] if guards.is_plain_exit(users(frames)) else frames
    is_new = reporter.can_search and not reporter.ongoing
    tensor = _culprit(frames, unused.first_new_node) if is_new else None
    cause = None if tensor is None else cause_of(tensor, reporter, frames)
    places = [reporter.backward_place, cause.place if cause else None, *unused.places]
    gave_up = bool(frames) or guards.leaves_loop(places)
    if cause and (gave_up or not reporter.loop.has_started):
        reporter.send(cause, *reporter.now(), "exit", [])
        unused.forget()
        return True
    if cause and not unused.has_skipped:  # the last batch was
        reporter.send(cause, *reporter.now(), "unused loss", [], "harmless")
    was_testing = any(guards.failed_test(f.f_code.co_filename, line) for f, line in frames[:1])
    if gave_up and (reporter.ongoing or unused.has_skipped or (unused.places and was_testing)):
        unused.settle((), False)
        reporter.send(REPEAT, *reporter.now(), "exit", [])
        return True
    return False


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
        words = set(re.findall(r"\w+", guards.failed_test(frame.f_code.co_filename, line)))
        held = {name: value for name, value in held.items() if name in words}
    bad = (t for _, t in tensors_in(held) if level(t) and not looks_like_mask(t))
    return _newest(t for t in bad if _number(t) >= first_new_node or _number(t) < 0)
