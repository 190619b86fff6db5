"""The rows of the paused step's batch, worst first, beside the contents of the selected one."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import cast

from textual import events
from textual.binding import Binding

from engine.records.batches import BatchContents, BatchRow
from engine.records.capsule_file import CapsuleError, read_header
from engine.records.capsules import Capsule
from engine.runner.redaction import Redactor

from ...text import MISSING, counted
from ...wording import indices
from ..numbers import figure
from ..session import Session
from ..spans import Line, Span, beside, fit, styled
from ..theme import PALETTES
from ..widgets.columns import Column, Columns
from .batch_fields import details, preview
from .pane import Pane

GUTTER = 2
WIDE_CELLS = 110  # from here on, the table has room for each row's contents
TABLE_SHARE = 0.55
_SHOWS = "each row of the step's batch, worst first, with its loss, dataset index and contents"


@lru_cache(maxsize=4)
def _batch_in(capsule: Capsule) -> BatchContents | str:
    try:
        batch = read_header(capsule.path).batch
    except CapsuleError as error:
        return str(error)
    if batch is None or not batch.rows:
        return f"The capsule of step {capsule.step} holds no rows to show."
    return cast(BatchContents, Redactor().record(batch))


class BatchPane(Pane):
    TITLE = "Batch"
    HINTS = (("↑↓", "choose a row"), ("enter", "open or close it"), ("z", "full screen"))
    BINDINGS = [Binding("enter", "open", priority=True)]

    def __init__(self, session: Session) -> None:
        super().__init__(session.view)
        self._session = session
        self._asked: Hashable = None
        self._request: int | None = None
        self._rows: list[BatchRow] = []
        self._index = 0
        self._is_open = False  # the selected row fills the pane

    def inputs(self) -> Hashable:
        return self.view.stamp, self._session.is_over, self._capsule(), self.view.finding

    def _fetch(self) -> None:
        """Asks at each new pause, and only while the pane is on the screen."""
        session, history, rank = self._session, self.view.history, self.view.table_rank
        pause = history.state(rank).pause
        if (history, pause, rank) != self._asked:
            self._asked, self._request, self._index, self.top = (history, pause, rank), None, 0, 0
            if pause and session.controls and not session.restarting:
                self._request = session.controls.show_batch(rank)

    def _capsule(self) -> Capsule | None:
        """That of the step in view, unless the script is paused there and can be asked itself."""
        view, pause = self.view, self.view.state.pause
        step = view.cursor
        if step is None and self._session.is_over:
            step = view.selected.step if view.selected else view.last
        if pause and step == pause.step:
            return None
        kept = [one for one in view.history.capsules() if one.step == step and one.kind]
        wanted = view.selected.rank if view.rank is None and view.selected else view.table_rank
        return next((one for one in kept if one.rank == wanted), None)

    def _contents(self) -> BatchContents | str:
        """Or else the reason why there are none."""
        session, cursor = self._session, self.view.cursor
        if capsule := self._capsule():
            if capsule != self._asked:
                self._asked, self._index, self.top = capsule, 0, 0
            return _batch_in(capsule)
        if session.is_over:
            again = (
                "r restarts it" if session.restarter else "run it with the dashboard, and g goes"
            )
            return f"A paused script shows {_SHOWS}. Those are never recorded: {again} to a step."
        self._fetch()
        if self._request is None:
            return f"Press space to pause, and see {_SHOWS}."
        answer = self.view.history.answer(self._request)
        if not isinstance(answer, BatchContents):
            return "Fetching the batch…"
        if answer.rows and cursor is not None and cursor < answer.step:
            return (
                f"Only the batch of step {answer.step} is held: Esc goes back to it, "
                "and r restarts the script and runs to another."
            )
        if answer.error and session.seat.is_attached:
            return f"{answer.error} A batch is held only from when you attach: n runs to the next."
        return answer.error or answer

    def draw(self, width: int, height: int) -> list[Line]:
        contents = self._contents()
        if isinstance(contents, str):
            self._rows, self.note = [], ""
            return self.empty("\n\n".join([*self._blamed(), contents]), width)
        # Batch norm spreads one row's NaN to the losses of all, and a capsule may have no losses.
        named = self._named_samples((self._capsule() or contents).step)
        self._rows = sorted(contents.rows, key=lambda row: row.sample not in named)
        size = counted(contents.size, "row")
        is_cut = contents.size > len(self._rows)
        self.note_origin(None, f"{len(self._rows)} of {size}" if is_cut else size)
        if self._is_open:
            return self.sheet(self._details(contents, width - 2, height), width, height)
        columns, cells = self._table(width, named)
        left = columns.used() + GUTTER + 2
        shown = self.visible_range(len(cells), height - 1)
        lines = [self._line(columns.row(cells[at]), at == self._index, left - 2) for at in shown]
        table = [[(" " * GUTTER, ""), *columns.header()], *self.with_scrollbar(lines, left)]
        right = self._details(contents, width - left - 2, height)
        if len(right) > height:
            right[height - 1 :] = [[("… enter shows the rest", "muted")]]
        edge: list[Line] = [[("│ ", "faint")]] * height
        return beside([(table, left), (edge, 2), (right, width - left - 2)], height)

    def _blamed(self) -> list[str]:
        """What a recording keeps of a batch: the rows and samples of a spike or a finding."""
        spike, finding = self.view.spike, self.view.finding
        if spike and spike.rows:
            named = (
                indices("sample", spike.samples) if spike.samples else indices("row", spike.rows)
            )
            return [f"The spike at step {spike.step} came from {named}."]
        if finding and finding.samples:
            named = indices("sample", finding.samples)
            return [f"The {finding.rule} finding at step {finding.step} came from {named}."]
        return []

    def _named_samples(self, step: int) -> Sequence[int]:
        """Those that the selected finding blames, if it is of this step."""
        finding = self.view.finding
        return (finding.samples or ()) if finding and finding.step == step else ()

    def _table(self, width: int, named: Sequence[int]) -> tuple[Columns, list[list[Span | Line]]]:
        rows = self._rows
        texts: dict[str, list[Span]] = {}
        if any(row.microbatch for row in rows):
            texts["micro"] = [(str(row.microbatch + 1), "muted") for row in rows]
        texts["row"] = [(str(row.row), "") for row in rows]
        if any(row.sample is not None for row in rows):
            texts["sample"] = [_sample(row.sample, named) for row in rows]
        if any(row.loss is not None for row in rows):
            texts["loss↓"] = [figure(row.loss) for row in rows]
            texts["share"] = [_share(row.share) for row in rows]
        columns = [
            Column(title, max(len(title), *(len(text) for text, _ in spans)), right=True)
            for title, spans in texts.items()
        ]
        cells: list[list[Span | Line]] = [list(row) for row in zip(*texts.values(), strict=True)]
        if width >= WIDE_CELLS:
            columns.append(Column("contents", 8, grow_to=width))
            for line, row in zip(cells, rows, strict=True):
                line.append(preview(row.fields, width))
        return Columns(columns, round(width * TABLE_SHARE)), cells

    def _line(self, cells: Line, is_selected: bool, width: int) -> Line:
        line = fit([("❯ " if is_selected else "  ", "key"), *cells], width)
        return styled(line, "selected") if is_selected and self.has_focus else line

    def _details(self, contents: BatchContents, width: int, height: int) -> list[Line]:
        row, lines = self._rows[self._index], list[Line]()
        if self._is_open:
            sample = "" if row.sample is None else f", sample {row.sample}"
            loss = [] if row.loss is None else [("  loss ", "muted"), figure(row.loss)]
            lines.append([(f"row {row.row}{sample}", "accent bold"), *loss])
        in_colour = self.app.theme in PALETTES
        room = height - len(lines)
        return lines + details(row.fields, contents.decoder, max(width, 8), room, in_colour)

    def action_move(self, by: int) -> None:
        if self._is_open:
            self.scroll_lines(by)
        elif self._rows:
            self._index = min(max(self._index + by, 0), len(self._rows) - 1)
            self.top = min(max(self.top, self._index - self.room + 1), self._index)
            self.redraw()

    def action_open(self) -> None:
        self._is_open = bool(self._rows) and not self._is_open
        self.top = 0 if self._is_open else self._index
        self.redraw()

    def on_click(self, event: events.Click) -> None:
        if not self._is_open and event.y and (index := self.top + event.y - 1) < len(self._rows):
            self.action_move(index - self._index)


def _sample(sample: int | None, named: Sequence[int]) -> Span:
    if sample in named:
        return f"✕ {sample}", "error"
    return MISSING if sample is None else str(sample), ""


def _share(share: float | None) -> Span:
    return (f"{share:.0%}", "muted") if share is not None and 0 <= share <= 1 else figure(None)
