"""What is being trained, and on what: in brief above the charts, or in full."""

from collections.abc import Hashable

from engine.records.setup import Setup

from ... import wording
from ..numbers import shape
from ..spans import Line, crop, joined, spread, wrap
from ..view import View
from ..widgets.columns import Column, Columns
from .pane import Pane

LABEL_CELLS = 10
BRIEF_SHARE = 0.25  # of the screen's height, at most


class SetupPane(Pane):
    TITLE = "Setup"
    HINTS = (("↑↓", "scroll"),)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.is_alone = False

    def inputs(self) -> Hashable:
        return self.view.stamp, self.is_alone

    def news(self, width: int, screen_height: int) -> list[Line]:
        """Of the setups that begin at the step at which the run stands, or that is looked at."""
        view = self.view
        step = view.state.pause.step if view.cursor is None and view.state.pause else view.cursor
        if view.finding and view.finding.step == step:
            return []  # the finding needs the room
        facts = [fact for setup in view.setups if setup.step == step for fact in _facts(setup)]
        budget = int(screen_height * BRIEF_SHARE)
        spare, blocks = max(budget - len(facts), 0), []
        for label, text in reversed(facts[:budget]):  # the batch is the first to get more rows
            blocks.append(_labelled(label, text, width - 2, spare + 1))
            spare -= len(blocks[-1]) - 1
        lines = [line for block in reversed(blocks) for line in block]
        if lines:
            lines[0] = spread(lines[0], [(" S", "key"), (" in full", "muted")], width - 2)
        return lines

    def draw(self, width: int, height: int) -> list[Line]:
        if not self.is_alone:
            return self.sheet(self.news(width, self.app.size.height), width, height)
        if not self.view.setups:
            return self.empty("A model's setup appears with its first backward pass.", width)
        rows = [line for setup in self.view.setups for line in _in_full(setup, width - 2)]
        return self.sheet(rows[:-1], width, height)


def _facts(setup: Setup) -> list[tuple[str, str]]:
    heading = ("", wording.setup_heading(setup))
    return [heading, *wording.weight_lines(setup), *wording.batch_lines(setup)]


def _labelled(label: str, text: str, width: int, most_rows: int) -> list[Line]:
    if not label:
        return [[(text, "bold")]]
    room = width - LABEL_CELLS
    rows = wrap(text, room)
    if rest := rows[most_rows - 1 :]:
        rows[most_rows - 1 :] = [crop(joined(rest, " "), room)]
    labels = [label, *[""] * (len(rows) - 1)]
    return [
        [(own.ljust(LABEL_CELLS), "muted"), *row] for own, row in zip(labels, rows, strict=True)
    ]


def _in_full(setup: Setup, width: int) -> list[Line]:
    lines: list[Line] = [
        [(wording.setup_heading(setup), "bold"), (f"  from step {setup.step}", "muted")],
        [],
    ]
    columns = Columns([Column("", 9), Column("weights", 7, True), Column("dtype", 8)], width)
    lines.append([*columns.header(), ("  module", "muted")])
    indent = columns.used() + 2
    for row in setup.modules:
        state = ("trainable", "good") if row.trainable else ("frozen", "muted")
        cells = columns.row([state, (wording.weight_count(row.weights), ""), (row.dtype, "")])
        first, *rest = wrap(wording.module_name(setup, row.name), width - indent)
        lines += [[*cells, ("  ", ""), *first], *([(" " * indent, ""), *line] for line in rest)]
    if setup.batch:
        lines += [[], *_batch(setup, width)]
    if labels := wording.ignored_labels(setup):
        lines += [[], [(labels, "")]]
    return [*lines, []]


def _batch(setup: Setup, width: int) -> list[Line]:
    titles = ("first batch", "shape", "dtype", "range")
    rows = [(t.name, shape(t.shape), t.dtype, wording.value_range(t)) for t in setup.batch]
    columns = Columns(
        [
            Column(title, len(title), grow_to=max(map(len, texts)))
            for title, *texts in zip(titles, *rows, strict=True)
        ],
        width,
    )
    return [columns.header(), *(columns.row([(text, "") for text in row]) for row in rows)]
