"""Learns which of the script's variables a step changes, so that a healthy step reads only those.

All the others can wait until a step has gone bad, since they still hold what they held when it
began. A survey looks at every slot as a model is called, and again before the update. A slot that
differs, or whose frame has returned, is volatile.
"""

import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import FrameType
from typing import Any

from ..script.frames import user_frames
from ..training.parameters import Track
from .models import Model, optimizers_of
from .slots import Path, follow, is_of_a_scalar, members, slots_in, token_of

MAX_VOLATILE = 64
MAX_OPTIMIZERS = 16  # whose settings are kept; some loops have one for each parameter
GENERATORS = "generators"

Tokens = dict[Path, Any]


def frame_roots(frames: Iterable[FrameType]) -> dict[str, Any]:
    """The user's frames, innermost first, with their modules' globals and the global generators."""
    generators = {"random": getattr(random.getstate, "__self__", None)}
    if numpy := sys.modules.get("numpy.random"):
        generators["numpy"] = getattr(numpy.get_state, "__self__", None)
    roots: dict[str, Any] = {GENERATORS: generators}
    for frame in frames:
        name, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if function != "<module>":
            roots.setdefault(f"{name}:{function}", frame)
        roots.setdefault(f"{name}:", frame.f_globals)
    roots.setdefault("__main__:", getattr(sys.modules.get("__main__"), "__dict__", {}))
    return roots


def optimizer_roots(tracks: Iterable[Track]) -> dict[str, Any]:
    named = islice(optimizers_of(tracks).items(), MAX_OPTIMIZERS)
    return {name: track.groups() for name, track in named}


def roots_of(frames: Iterable[FrameType], models: Iterable[Model]) -> dict[str, Any]:
    return frame_roots(frames) | {k: part for model in models for k, part in model.parts().items()}


class Variables:
    def __init__(self) -> None:
        self.volatile: set[Path] = set()
        self._first: Tokens = {}  # of each slot, when its root was first seen
        self._settings: set[Path] = set()  # see `learn`
        self._known_roots: set[str] = set()
        self._wanted: dict[str, list[Path]] = {}  # the volatile ones, by root

    def survey(self, roots: Mapping[str, Any], is_start: bool) -> Tokens:
        """`is_start`: a replay could begin here, and would then find these same values."""
        tokens = {path: token_of(value) for path, value in slots_in(roots)}
        if is_start and (new := roots.keys() - self._known_roots):
            self._known_roots |= new
            self._first |= {path: token for path, token in tokens.items() if path[0] in new}
        for path in self._settings & tokens.keys():
            if tokens[path] != self._first[path]:
                self._add(path)
        return tokens

    def learn(self, before: Tokens, after: Tokens, copied: set[Path]) -> None:
        """An object that a returned frame knew has many numbers, most of them settings. Those
        wait until a survey finds them changed."""
        for path, token in before.items():
            if token is not None and path not in copied and token != after.get(path):
                is_setting = len(path) > 2 and path not in after and is_of_a_scalar(token)
                if is_setting and token == self._first.get(path):
                    self._settings.add(path)
                else:
                    self._add(path)

    def _add(self, path: Path) -> None:
        if path not in self.volatile and len(self.volatile) < MAX_VOLATILE:
            self.volatile.add(path)
            self._wanted.setdefault(path[0], []).append(path)

    def read(self, parts: Mapping[str, Any]) -> Iterator[tuple[Path, Any]]:
        """The volatile slots as they are now. `parts` are the roots within models."""
        frames = frame_roots(user_frames())
        for name, paths in self._wanted.items():
            root = frames.get(name) or parts.get(name)
            root = members(root) if type(root) is FrameType else root
            for path in paths:
                yield path, follow(root, path[1:])

    def is_as_at_first(self, path: Path, value: Any) -> bool:
        """The script will come to the same value by itself, or to the user's correction of it."""
        return path in self._first and self._first[path] == token_of(value)
