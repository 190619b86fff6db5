"""How far apart each pair of twins is, and which tensors are the worst."""

from collections.abc import Hashable

from textual import events

from engine.records.updates import Twin

from ..metrics import Subject, twin_subject
from ..numbers import figure
from ..spans import Line, beside, fit, spread, styled
from ..view import View
from ..widgets.columns import Column, Columns
from .charts import ChartBox, Looks
from .pane import Pane

CHART_SHARE = 0.45
MAX_TWINS = 200


class Twins(Pane):
    TITLE = "Twins"
    HINTS = (("↑↓", "choose twins"),)

    def __init__(self, view: View, looks: Looks) -> None:
        super().__init__(view)
        self.subject: Subject | None = None
        self._looks = looks
        self._box = ChartBox(view, looks)
        self._chosen: str | None = None
        self._twins: list[Twin] = []
        self._owners: list[str] = []  # the name of each line's twins

    def inputs(self) -> Hashable:
        return self.view.stamp, self.view.window(), self.subject and self._looks.of(self.subject)

    def draw(self, width: int, height: int) -> list[Line]:
        view = self.view
        twins = view.history.twins(view.cursor, view.table_rank)
        self._twins = sorted(twins, key=lambda twin: (twin.within, not twin.declared))[:MAX_TWINS]
        if not twins:
            self.note, self.subject = "", None
            text = (
                "No twins. Declare two things that should stay equal with engine.compare(name, a, "
                "b). Two optimizers that start from the same weights are paired unasked."
            )
            return self.empty(text, width)
        chosen = next((twin for twin in self._twins if twin.name == self._chosen), self._twins[0])
        self.note_origin(chosen.step)
        self.subject = twin_subject(chosen.name, chosen.declared)
        chart_width = round(width * CHART_SHARE)
        room = width - chart_width
        names = tuple(tensor.name for tensor in chosen.worst)
        longest = max(map(len, names), default=0)
        columns = Columns(
            [
                Column("  tensor", 12, grow_to=longest + 2, names=names),
                Column("abs diff", 8, right=True),
                Column("rel diff", 8, right=True, spare=1),
                Column("", 1),
            ],
            room - 2,
        )
        rows: list[Line] = []
        self._owners = []
        for twin in self._twins:
            lines = [self._heading(twin, twin is chosen, room - 2)]
            lines += _tensors(twin, columns, room - 2) if twin is chosen else []
            rows += lines
            self._owners += [twin.name] * len(lines)
        chart = self._box.draw(self.subject, chart_width, height)
        return beside([(chart, chart_width), (self.sheet(rows, room, height), room)], height)

    def _heading(self, twin: Twin, chosen: bool, width: int) -> Line:
        state = ("✓ within", "good") if twin.within else ("✕ apart", "error bold")
        state = state if twin.declared else ("paired", "muted")
        right = [(" ", ""), figure(twin.max_abs_diff, not twin.declared), (" ", ""), state]
        line = spread([("❯ " if chosen else "  ", "key"), (twin.name, "bold")], right, width)
        return styled(line, "selected") if chosen and self.has_focus else line

    def action_move(self, by: int) -> None:
        names = [twin.name for twin in self._twins]
        if abs(by) != 1 or len(names) < 2 or self.subject is None:
            return self.scroll_lines(by)
        index = min(max(names.index(self.subject.title) + by, 0), len(names) - 1)
        self._chosen, self.top = names[index], index - 1
        return self.redraw()

    def on_click(self, event: events.Click) -> None:
        if event.x >= self.size.width * CHART_SHARE and self.top + event.y < len(self._owners):
            self._chosen = self._owners[self.top + event.y]
            self.redraw()


def _tensors(twin: Twin, columns: Columns, width: int) -> list[Line]:
    lines = [columns.header()] if twin.worst else []
    for tensor in twin.worst:
        differences = (
            figure(d, not twin.declared) for d in (tensor.max_abs_diff, tensor.max_rel_diff)
        )
        sign = ("", "") if tensor.within else ("✕", "error bold")
        line = fit(columns.row([("  " + tensor.name, ""), *differences, sign]), width)
        if tensor.note:  # it has no figures
            line = spread([(f"  {tensor.name}  ", ""), (tensor.note, "muted")], [sign], width)
        lines.append(line if tensor.within else styled(line, "error-row"))
    return lines
