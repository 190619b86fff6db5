"""The rows of the parameter table."""

import math
from collections.abc import Iterable

from engine.history import ParamRow

from ..view import View
from .tree import Node, findings_of


class Entry(Node):
    """A parameter, whose id is its key, or a module with the totals of its parameters."""

    rank: int
    grad_norm: float | None
    delta_norm: float | None
    weight_norm: float | None
    estimated: bool
    param: ParamRow | None = None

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


def _entry(row: ParamRow, rank: int) -> Entry:
    norms = (row.grad_norm, row.delta_norm, row.weight_norm)
    return Entry(row.id, row.name, row.findings, (), 0, rank, *norms, row.estimated, row)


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


def _total(norms: Iterable[float | None]) -> float | None:
    known = [norm for norm in norms if norm is not None]
    return math.nan if any(map(math.isnan, known)) else math.hypot(*known) if known else None


def module_entry(path: str, members: list[Entry]) -> Entry:
    return Entry(
        key=path,
        name=path,
        findings=findings_of(members),
        members=members,
        depth=0,
        rank=members[0].rank,
        grad_norm=_total(member.grad_norm for member in members),
        delta_norm=_total(member.delta_norm for member in members),
        weight_norm=_total(member.weight_norm for member in members),
        estimated=any(member.estimated for member in members),
    )
