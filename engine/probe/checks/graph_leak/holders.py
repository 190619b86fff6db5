"""Tells a kept graph from garbage, and finds the variables that keep it."""

import collections
import gc
import linecache
import re
from collections.abc import Callable, Iterator
from types import FrameType

from ....records.base import Place
from ...compat.nodes import Node
from ...graph.walk import walk
from ...script.frames import place_at, user_frames
from ...script.variables import tensors_in, variables

MAX_SEARCHED_NODES = 20_000
MAX_SEARCHED_ITEMS = 64
SEARCH_DEPTH = 3  # such as `self.history`, a list of dicts of tensors


def collect_garbage() -> bool:
    """A graph in a reference cycle is garbage, not a leak. False if the script has switched the
    collector off: then only a variable that holds the graphs can tell the two apart."""
    collects = gc.isenabled() and gc.get_threshold()[0] > 0
    if collects:
        gc.collect()
    return collects


def holders_of(is_old: Callable[[Node], bool]) -> Iterator[tuple[str, Place | None]]:
    """The variables whose graphs have such a node."""
    for frame in user_frames():
        held = collections.defaultdict(list)
        for name, tensor in tensors_in(variables(frame), SEARCH_DEPTH):
            if tensor.grad_fn is not None:
                held[name].append(tensor)
        for name, tensors in held.items():
            if any(map(is_old, walk(tensors[-MAX_SEARCHED_ITEMS:], MAX_SEARCHED_NODES).nodes)):
                yield name, _written_at(frame, name)


def _written_at(frame: FrameType, name: str) -> Place | None:
    """The line of that function that adds to the variable."""
    word = re.escape(name)
    adds = re.compile(rf"\b{word}(\[.*\])?\s*(\+=|\.append|\.extend)|\b{word}\b.*=.*\b{word}\b")
    file = frame.f_code.co_filename
    lines = sorted({line for _, _, line in frame.f_code.co_lines() if line})
    found = next((line for line in lines if adds.search(linecache.getline(file, line))), None)
    return place_at(file, found) if found else None
