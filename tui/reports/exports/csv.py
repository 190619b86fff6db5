"""A table with a row for each optimizer step, or for each step that has none."""

import codecs
import csv
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from engine.records.base import Record
from engine.records.evaluations import EvaluationPass
from engine.records.loop import (
    BEFORE_CLIP,
    PHASES,
    Backward,
    Logged,
    ManualUpdate,
    SkippedStep,
    Step,
)
from engine.records.names import Names
from engine.records.updates import Twin

from ...text import clean
from . import Run

COLUMNS = (
    *("step", "rank", "track", "track_step", "loss", "grad_norm", "delta_norm", "delta_estimated"),
    *("weight_norm", "saved_bytes", "lr", "loss_scale", "skipped", "step_s", "time_s"),
    *(metric.key for metric in (BEFORE_CLIP, *PHASES)),
)
MAX_NAMED_COLUMNS = 1_000
MAX_HELD_ROWS = 10_000
Row = dict[str, Any]
InRows = Backward | ManualUpdate | Step | SkippedStep | Logged | EvaluationPass | Twin


def export(run: Run, file: BinaryIO) -> None:
    named: dict[str, None] = {}
    for record in run.records():
        for column in _named_values(record):
            if len(named) < MAX_NAMED_COLUMNS:
                named[column] = None
    text = codecs.getwriter("utf-8")(file)
    writer = csv.DictWriter(text, [*COLUMNS, *named], extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(_rows(run.records()))


def _named_values(record: Record) -> Row:
    """The prefixes also keep a spreadsheet from taking a name for a formula."""
    if isinstance(record, Logged):
        return {f"log:{clean(name)}": value for name, value in record.values.items()}
    if isinstance(record, EvaluationPass) and record.loss is not None:
        return {f"eval_loss:{clean(record.name)}".removesuffix(":"): record.loss}
    if isinstance(record, Twin) and record.declared:
        return {f"twin:{clean(record.name)}": record.max_abs_diff}
    return {}


def _as_text(name: str) -> str:
    name = clean(name)
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


@dataclass
class _StepRows:
    """One step of one rank."""

    step: int
    rank: int
    updates: list[Row] = field(default_factory=list)
    backwards: Row = field(default_factory=dict)  # stands in if there is no update
    saved_bytes: dict[int | None, int] = field(default_factory=dict)  # the largest, by track
    named: Row = field(default_factory=dict)

    def add(self, record: Record, names: Names) -> None:
        if isinstance(record, Backward):
            self._add_backward(record)
        elif isinstance(record, ManualUpdate):
            self.backwards["delta_norm"] = record.delta_norm
            self.backwards["delta_estimated"] = int(record.delta_estimated)
        elif isinstance(record, Step | SkippedStep):
            row = {name: getattr(record, name, None) for name in COLUMNS}
            row["track"] = _as_text(names.track(record.track))
            row["saved_bytes"] = self.saved_bytes.get(record.track)
            row["skipped"] = int(isinstance(record, SkippedStep))
            if isinstance(record, Step):
                row["lr"] = record.lrs[0] if record.lrs else None
                row["delta_estimated"] = int(record.delta_estimated)
            self.updates.append(row)
        elif len(self.named) < MAX_NAMED_COLUMNS:
            self.named |= _named_values(record)

    def _add_backward(self, record: Backward) -> None:
        row = self.backwards
        if record.loss is not None:
            row["loss"] = row.get("loss", 0.0) + record.loss
        row |= {name: getattr(record, name) for name in ("grad_norm", "loss_scale", "time_s")}
        if record.saved_bytes is not None:
            for track in (None, *record.tracks):
                self.saved_bytes[track] = max(self.saved_bytes.get(track, 0), record.saved_bytes)
            row["saved_bytes"] = self.saved_bytes[None]

    def rows(self) -> list[Row]:
        shared = {"step": self.step, "rank": self.rank, **self.named}
        return [row | shared for row in self.updates or [self.backwards]]


def _rows(records: Iterator[Record]) -> Iterator[Row]:
    names: defaultdict[int, Names] = defaultdict(Names)
    open_steps: dict[int, _StepRows] = {}
    for record in records:
        rank = record.rank
        if not isinstance(record, InRows):
            names[rank].observe(record)
            continue
        current = open_steps.get(rank)
        if current is None or current.step != record.step or len(current.updates) > MAX_HELD_ROWS:
            yield from current.rows() if current else ()
            current = open_steps[rank] = _StepRows(record.step, rank)
        current.add(record, names[rank])
    for current in open_steps.values():
        yield from current.rows()
