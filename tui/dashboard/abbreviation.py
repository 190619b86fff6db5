"""Shortens a dotted name to the parts that tell it from its neighbours."""

import functools
import re
from collections import Counter
from collections.abc import Iterator

from rich.cells import cell_len

from ..text import shared_length
from .spans import ELLIPSIS, safe, tail

Path = tuple[str, ...]
_INDEX = "0"  # stands for any index, so that all the layers of a stack are shortened alike
_GAP = re.compile(rf"\.?{ELLIPSIS}[.{ELLIPSIS}]*")


def abbreviated(name: str, width: int, neighbours: tuple[str, ...]) -> str:
    """Such as "…layers.3…q_proj.lora_A…". An index is the last thing to go."""
    parts = safe(name).split(".")
    text = ".".join(parts)
    for at, shorter in _cuts(_path(name), neighbours) if cell_len(text) > width else ():
        parts[at] = shorter
        text = _GAP.sub(ELLIPSIS, ".".join(parts))
        if cell_len(text) <= width:
            break
    return tail(text, width)


def _path(name: str) -> Path:
    return tuple(_INDEX if part.isdecimal() else part for part in safe(name).split("."))


@functools.lru_cache(maxsize=8)
def _children(names: tuple[str, ...]) -> dict[Path, set[str]]:
    children: dict[Path, set[str]] = {}
    for path in set(map(_path, names)):
        for depth, part in enumerate(path):
            children.setdefault(path[:depth], set()).add(part)
    return children


def _cuts(path: Path, neighbours: tuple[str, ...]) -> Iterator[tuple[int, str]]:
    """Each is a position and what is left of that part. The one that loses least comes first."""
    children = _children(neighbours)
    words = [at for at, part in enumerate(path) if part != _INDEX]
    alone = [at for at in words if children.get(path[:at]) == {path[at]}]
    implied: list[int] = []
    for at in words:
        if at not in alone and at - 1 not in implied and _is_implied(path[: at + 1], children):
            implied.append(at)
    # The word before an index says what it counts.
    spare = sorted([*alone, *implied], key=lambda at: path[at + 1 : at + 2] == (_INDEX,))
    spare = spare[: len(path) - 1]
    yield from ((at, ELLIPSIS) for at in spare)
    for at in (at for at in reversed(words) if at not in spare):
        others = children.get(path[:at], set()) - {path[at]}
        shared = max((shared_length([path[at], other]) for other in others), default=0)
        if shared + 2 < len(path[at]):
            yield at, path[at][: shared + 1] + ELLIPSIS


def _is_implied(path: Path, children: dict[Path, set[str]]) -> bool:
    """As `self_attn` is by `q_proj`, which nothing beside it holds."""
    own, parent = children.get(path, set()), path[:-1]
    siblings = children.get(parent, set())
    held = Counter(word for sibling in siblings for word in children.get((*parent, sibling), ()))
    is_distinct = all(held[word] == 1 and word not in siblings for word in own)
    return len(own) > 1 and is_distinct and _INDEX not in own
