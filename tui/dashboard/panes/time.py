"""Where a step's time goes: waiting for data, forward, backward and optimizer."""

import statistics
from collections.abc import Hashable

from engine.history import SeriesKey
from engine.records.loop import PHASES, Step

from ...text import duration, number
from ..metrics import Subject
from ..numbers import figure, meter
from ..spans import Line, beside, wrap
from ..view import View
from ..widgets.columns import Column, Columns
from .charts import ChartBox, Looks
from .pane import Pane

TABLE_CELLS = 56
MIN_TABLE_CELLS = 40
BUCKETS = 64  # the usual time is the median of their means, which a slow first step does not move
MAX_TRACKS = 8
STARVED_SHARE = 0.3  # of a step spent waiting for data, from which the pane says what to try


def _seconds(value: float, digits: int = 3) -> str:
    return f"{number(value, digits)} s" if value >= 1 else f"{number(value * 1000, digits)} ms"


# On a linear scale, the slow first step would flatten the rest.
SUBJECT = Subject("time", tuple(phase.key for phase in PHASES), text=_seconds, log=True)


class TimePane(Pane):
    TITLE = "Time"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._box = ChartBox(view, Looks())

    def inputs(self) -> Hashable:
        return self.view.stamp, self.view.window()

    def draw(self, width: int, height: int) -> list[Line]:
        view = self.view
        steps = view.history.steps(view.cursor, view.table_rank)
        timed = [step for step in steps if any(getattr(step, phase.key) for phase in PHASES)]
        shown = [step for step in timed if view.track in (None, step.track)][-MAX_TRACKS:]
        self.note_origin(max((step.step for step in shown), default=None))
        if not shown:
            return self.empty("Times appear with the first optimizer step.", width)
        room = min(max(width // 2, MIN_TABLE_CELLS), TABLE_CELLS, width)
        rows = [row for step in shown for row in self._table(step, len(timed) == 1, room - 2)]
        chart = self._box.draw(SUBJECT, width - room, height)
        return beside([(self.sheet(rows, room, height), room), (chart, width - room)], height)

    def _table(self, step: Step, is_alone: bool, width: int) -> list[Line]:
        times = {p.legend: (getattr(step, p.key), self._usual(step, p.key)) for p in PHASES}
        if is_alone and step.step_s is not None:  # otherwise `step_s` holds the other tracks' too
            whole = (step.step_s, self._usual(step, "step_s") or 0.0)
            now, usual = (sum(filter(None, column)) for column in zip(*times.values(), strict=True))
            times["other"] = (max(whole[0] - now, 0.0), max(whole[1] - usual, 0.0))
        total_s = sum(usual or 0.0 for _, usual in times.values()) or 1.0
        track = "" if is_alone else self.view.history.label(SeriesKey("", step.rank, step.track))
        columns = Columns(
            [
                Column(track, 9),
                Column("this step", 9, right=True),
                Column("usual", 8, right=True),
                Column("", 4, right=True),
                Column("", 4, spare=1, grow_to=16),
            ],
            width,
        )
        rows = [columns.header()]
        for name, (now_s, usual_s) in times.items():
            share = (usual_s or 0.0) / total_s
            figures = [figure(value, text=duration) for value in (now_s, usual_s)]
            bar = meter(share, columns.widths.get(4, 0))
            rows.append(columns.row([(name, ""), *figures, (f"{share:.0%}", ""), bar]))
        if (times["data"][1] or 0.0) / total_s >= STARVED_SHARE:
            rows += wrap("It waits for data: try more loader workers.", width, "warning")
        return rows

    def _usual(self, step: Step, metric: str) -> float | None:
        key = SeriesKey(metric, step.rank, step.track)
        buckets = self.view.history.buckets(key, BUCKETS, *self.view.window())
        means = [bucket.mean for bucket in buckets if bucket.mean is not None]
        return statistics.median(means) if means else None
