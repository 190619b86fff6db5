"""Folds the names of a model's weights into a few, such as "layers.0-11.{q,v}.lora_A"."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ....records.setup import ModuleWeights
from ...script.naming import join

MAX_ROWS = 16  # of one kind
MAX_SIBLINGS = 8  # in one pair of braces


class Kind(NamedTuple):
    trainable: bool
    dtype: str


class Weight(NamedTuple):
    name: str
    elements: int
    kind: Kind


@dataclass
class _Node:
    children: dict[str, "_Node"] = field(default_factory=dict)
    elements: dict[Kind, int] = field(default_factory=dict)  # of all that is beneath it


def folded(weights: Iterable[Weight]) -> list[ModuleWeights]:
    """The trainable ones first, and each kind in the model's order."""
    root = _Node()
    for name, elements, kind in weights:
        path = [root]
        for part in name.split("."):
            path.append(path[-1].children.get(part) or _Node())
            path[-2].children[part] = path[-1]
        for node in path:
            node.elements[kind] = node.elements.get(kind, 0) + elements
    rows = []
    for kind in sorted(root.elements, key=lambda kind: not kind.trainable):
        named = _parts(root, kind)
        if rest := named[MAX_ROWS:]:
            named[MAX_ROWS:] = [("others", sum(elements for _, elements in rest))]
        rows += [ModuleWeights(name=name, weights=n, **kind._asdict()) for name, n in named]
    return rows


def _parts(node: _Node, kind: Kind) -> list[tuple[str, int]]:
    """The largest parts of it that are all of that kind. Siblings that are alike share a name."""
    alike: dict[str, dict[str, int]] = {}  # by what follows the siblings' own names
    for name, child in node.children.items():
        if kind in child.elements:
            is_whole = len(child.elements) == 1 or not child.children
            for rest, elements in [("", child.elements[kind])] if is_whole else _parts(child, kind):
                alike.setdefault(rest, {})[name] = elements
    return [(join(_any_of(list(own)), rest), sum(own.values())) for rest, own in alike.items()]


def _any_of(names: Sequence[str]) -> str:
    words = [name for name in names if not name.isdecimal()]
    numbers = sorted(int(name) for name in names if name.isdecimal())
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        words.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    if len(words) > MAX_SIBLINGS:
        words[MAX_SIBLINGS - 2 : -1] = ["..."]
    return words[0] if len(words) == 1 else "{" + ",".join(words) + "}"
