"""The rows of the parameter table: gathered, filtered, folded by module and sorted."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct

from engine.history import ParamRow
from engine.records.run import Finding

from ..view import View


class Entry(Struct, gc=False):  # thousands are made each frame, and they form no cycle
    """A parameter, or a module with the totals of its parameters."""

    key: int | str  # a parameter's id, or a module's path
    name: str
    rank: int
    grad_norm: float | None
    delta_norm: float | None
    weight_norm: float | None
    estimated: bool
    findings: tuple[Finding, ...]
    param: ParamRow | None = None
    members: "Sequence[Entry]" = ()
    depth: int = 0

    @property
    def relative_delta(self) -> float | None:
        if self.delta_norm is None or not self.weight_norm:
            return None
        return self.delta_norm / self.weight_norm

    @property
    def elements(self) -> int:
        if self.param:
            return math.prod(self.param.info.shape)
        return sum(member.elements for member in self.members)

    @property
    def worst(self) -> Finding | None:
        return min(self.findings, key=lambda f: f.severity != "error", default=None)


def _entry(row: ParamRow, rank: int) -> Entry:
    norms = (row.grad_norm, row.delta_norm, row.weight_norm)
    return Entry(row.id, row.name, rank, *norms, row.estimated, row.findings, row)


def gather(view: View) -> list[Entry]:
    """With all ranks together: the first rank's rows, and the others' where they have findings."""
    rank = view.table_rank
    entries = [_entry(row, rank) for row in view.history.parameters(view.cursor, rank)]
    elsewhere = {f.rank for f in view.findings if f.params and rank not in (f.rank, *f.ranks)}
    for other in sorted(elsewhere) if view.rank is None else ():
        places = {entry.name: index for index, entry in enumerate(entries)}
        for row in view.history.parameters(view.cursor, other):
            if not row.findings:
                continue
            entry = _entry(row, other)
            if row.name not in places:
                entry.key = f"{other}:{row.id}"
                entries.append(entry)
            elif not (first := entries[places[row.name]]).findings:
                entry.key = first.key
                entries[places[row.name]] = entry
    if view.track is not None:
        entries = [entry for entry in entries if entry.param and entry.param.track == view.track]
    return entries


def matching(entries: list[Entry], pattern: str) -> list[Entry]:
    """By part of the name or of a rule's name. `*` stands for any text."""
    pattern = pattern.strip().lower()
    if not pattern:
        return entries
    glob = "*" + pattern.replace("[", "[[]") + "*"

    def matches(text: str) -> bool:
        return fnmatchcase(text.lower(), glob) if "*" in pattern else pattern in text.lower()

    return [e for e in entries if matches(e.name) or any(matches(f.rule) for f in e.findings)]


def magnitude(value: float | None) -> float:
    """For sorting: a missing value is the least, and NaN the greatest."""
    return -1.0 if value is None else math.inf if math.isnan(value) else value


def urgency(entry: Entry) -> int:
    return 0 if (worst := entry.worst) is None else 2 if worst.severity == "error" else 1


Order = tuple[Callable[[Entry], Any], bool] | None  # a key, and whether it descends


def in_order(entries: list[Entry], order: Order) -> list[Entry]:
    return sorted(entries, key=order[0], reverse=order[1]) if order else entries


def _total(norms: Iterable[float | None]) -> float | None:
    known = [norm for norm in norms if norm is not None]
    return math.nan if any(map(math.isnan, known)) else math.hypot(*known) if known else None


def _module(path: str, members: list[Entry]) -> Entry:
    while True:  # a module that holds only one other shares its row
        heads = {member.name[len(path) :].partition(".")[:2] for member in members}
        head, dot = heads.pop()
        if heads or not dot:
            break
        path += head + dot
    findings = {finding.id: finding for member in members for finding in member.findings}
    return Entry(
        path,
        path,
        members[0].rank,
        _total(member.grad_norm for member in members),
        _total(member.delta_norm for member in members),
        _total(member.weight_norm for member in members),
        any(member.estimated for member in members),
        tuple(findings.values()),
        members=members,
    )


def folded(
    entries: Sequence[Entry],
    is_open: Callable[[str], bool],
    order: Order,
    path: str = "",
    depth: int = 0,
) -> Iterator[Entry]:
    """A tree in the order of its rows. A module's path ends in a dot."""
    branches: dict[int | str, list[Entry]] = {}
    for index, entry in enumerate(entries):
        head, dot, _ = entry.name[len(path) :].partition(".")
        branches.setdefault(path + head + dot if dot else index, []).append(entry)
    level = [
        _module(key, members) if isinstance(key, str) else members[0]
        for key, members in branches.items()
    ]
    for entry in in_order(level, order):
        entry.depth = depth
        yield entry
        if entry.members and is_open(entry.name):
            yield from folded(entry.members, is_open, order, entry.name, depth + 1)
