"""Rows with dotted names: filtered, sorted, and folded by module."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from msgspec import Struct

from engine.records.run import Finding


class Node(Struct, gc=False):  # thousands are made each frame, and they form no cycle
    """A row of a table, or a module that stands for its `members`."""

    key: int | str  # a module's is its path, which ends in a dot
    name: str
    findings: tuple[Finding, ...]
    members: Sequence[Any]
    depth: int

    @property
    def worst(self) -> Finding | None:
        return min(self.findings, key=lambda f: f.severity != "error", default=None)


N = TypeVar("N", bound=Node)
Order = tuple[Callable[[Any], Any], bool] | None  # a key, and whether it descends


def matching(rows: list[N], pattern: str) -> list[N]:
    """By part of the name or of a rule's name. `*` stands for any text."""
    pattern = pattern.strip().lower()
    if not pattern:
        return rows
    glob = "*" + pattern.replace("[", "[[]") + "*"

    def matches(text: str) -> bool:
        return fnmatchcase(text.lower(), glob) if "*" in pattern else pattern in text.lower()

    return [r for r in rows if matches(r.name) or any(matches(f.rule) for f in r.findings)]


def magnitude(value: float | None) -> float:
    """For sorting: a missing value is the least, and NaN the greatest."""
    return -1.0 if value is None else math.inf if math.isnan(value) else value


def urgency(row: Node) -> int:
    return 0 if (worst := row.worst) is None else 2 if worst.severity == "error" else 1


def natural(row: Node) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", row.name)]


def in_order(rows: list[N], order: Order) -> list[N]:
    return sorted(rows, key=order[0], reverse=order[1]) if order else rows


def findings_of(members: Sequence[Node]) -> tuple[Finding, ...]:
    return tuple({id(finding): finding for row in members for finding in row.findings}.values())


def _shared_path(path: str, members: Sequence[Node]) -> str:
    """A module that holds only one other shares its row."""
    while True:
        heads = {member.name[len(path) :].partition(".")[:2] for member in members}
        head, dot = heads.pop()
        if heads or not dot:
            return path
        path += head + dot


def folded(
    rows: Sequence[N],
    module: Callable[[str, list[N]], N],
    is_open: Callable[[str], bool],
    order: Order,
    path: str = "",
    depth: int = 0,
) -> Iterator[N]:
    """A tree in the order of its rows. `module` makes the row for a path and its members."""
    parts = [row.name[len(path) :].partition(".") for row in rows]
    modules = {head for head, dot, _ in parts if dot}
    branches: dict[int | str, list[N]] = {}
    for index, (row, (head, _, _)) in enumerate(zip(rows, parts, strict=True)):
        # A row that is named as a module is, such as that module's own output, goes inside it.
        branches.setdefault(f"{path}{head}." if head in modules else index, []).append(row)
    level = [
        module(_shared_path(key, members), members) if isinstance(key, str) else members[0]
        for key, members in branches.items()
    ]
    for row in in_order(level, order):
        row.depth = depth
        yield row
        if row.members and is_open(row.name):
            yield from folded(row.members, module, is_open, order, row.name, depth + 1)
