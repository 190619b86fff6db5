"""The live charts, a page at a time."""

import math
from collections.abc import Hashable
from typing import Literal

from textual import events
from textual.app import ComposeResult
from textual.containers import Grid

from engine.history import Point

from .. import metrics
from ..charting.braille import DOTS_ACROSS
from ..charting.chart import SKIPPED, SPIKE, Chart, Look, Trace, legend
from ..metrics import Series, Subject
from ..numbers import figure
from ..spans import Line, Span, joined, width_of
from ..view import View, mark
from ..widgets.panel import Panel, framed

MAX_CHARTS = 6
POINTS_A_CELL = 2 * DOTS_ACROSS  # buckets come in powers of two: this leaves no dot without one
ROWS_A_LEGEND_ROW = 5
WHEEL_ZOOM = 1.5


class Looks:
    """How the user has asked to see each chart."""

    def __init__(self) -> None:
        self.log: dict[Subject, bool] = {}
        self.smooth: dict[Subject, bool] = {}
        self.shared_legend: tuple[str, ...] = ()  # shown once in the header, for want of room

    def of(self, subject: Subject) -> tuple[bool, bool]:
        return self.log.get(subject, subject.log), self.smooth.get(subject, False)

    def toggle(self, look: Literal["log", "smooth"], subjects: list[Subject]) -> None:
        log, smooth = self.of(subjects[0])
        choices, now = (self.log, log) if look == "log" else (self.smooth, smooth)
        choices.update(dict.fromkeys(subjects, not now))


class ChartBox:
    """One chart in its frame. The lines are kept while only the cursor moves."""

    def __init__(self, view: View, looks: Looks) -> None:
        self.chart: Chart | None = None
        self._view = view
        self._looks = looks
        self._traced: Hashable = None
        self._charted: Hashable = None
        self._series: list[Series] = []
        self._traces: list[Trace] = []
        self._left_out = 0

    def draw(self, subject: Subject, width: int, height: int, focused: bool = False) -> list[Line]:
        view, inner = self._view, width - 2
        window = None if subject.has_own_axis else view.window()
        traced = (
            subject,
            view.frame,
            view.track,
            view.rank,
            window,
            width,
            self._left_out and view.cursor,
        )
        if traced != self._traced:
            self._traced = traced
            self._series, self._left_out = metrics.series_of(view, subject)
            if subject == metrics.MAIN[0]:
                self._series, more = metrics.with_evaluations(view, self._series)
                self._left_out += more
            first, last = window or (None, None)
            self._traces = [s.trace(inner * POINTS_A_CELL, first, last) for s in self._series]
        at = None if subject.has_own_axis else view.cursor
        points = [series.history.value(series.key, at) for series in self._series]
        values = [self._value(subject, *pair) for pair in zip(self._series, points, strict=True)]
        title: Line = [(subject.title, "bold")]
        key: list[Line] = []
        entries = list(zip(self._traces, values, strict=True))
        names = tuple(trace.name for trace in self._traces)
        if len(names) > 1 and names != self._looks.shared_legend:
            key = legend(entries, inner, max((height - 2) // ROWS_A_LEGEND_ROW, 1))
        own = sum(not series.is_evaluation for series in self._series)  # the title is about these
        entries, values, points = entries[:own], values[:own], points[:own]
        if len(values) > 1:
            shown = [
                [trace.symbol, (" ", ""), value] for trace, value in entries if not trace.limit
            ]
            whole = joined([title, *shown])
            if not any(value in line for line in key for value in values):
                # The legend had no room for values. Show a non-finite one, or else the newest.
                weights = [
                    (not math.isfinite(p.value), p.step) if p else (False, -1) for p in points
                ]
                worst = shown[max(range(len(shown)), key=weights.__getitem__)]
                title = whole if width_of(whole) <= inner - 2 else joined([title, worst], " ")
        elif values:
            title = joined([title, [values[0]]])
        limits = {metrics.clipped_to(series, at) for series in self._series}
        if len(limits) == 1 and (limit := limits.pop()):
            title = _with_clip(title, limit, inner - 2)
        title = _shortened(title, inner - 2)
        rows = height - 2 - len(key)
        log, smooth = self._looks.of(subject)
        if rows < 1 or inner < 2 or not any(trace.points for trace in self._traces):
            self.chart = self._charted = None
            waiting = "not measured" if view.ended else "nothing yet"
            text = "nothing in these steps" if self._series else waiting
            body: list[Line] = [*[[]] * ((height - 3) // 2), [(text.center(inner), "faint")]]
            return framed(body, width, height, title, focused=focused)
        charted = (traced, rows, log, smooth)
        if self.chart is None or charted != self._charted:
            self._charted = charted
            self._look = self._look_of(subject, window, inner)
            self.chart = Chart(self._traces, self._look, inner, rows)
        age = "" if subject.has_own_axis else self._age(points)
        notes = {
            age: bool(age),
            "by track step": subject.has_own_axis,
            f"{SKIPPED} skipped": bool(self._look.skipped),
            f"+{self._left_out} more": self._left_out > 0,
            "log": log,
            "smooth": smooth,
            f"{SPIKE} spike": bool(self._look.spikes),
        }
        texts = [text for text, holds in notes.items() if holds]
        while texts and width_of(title) + len(" · ".join(texts)) + 4 > inner:
            texts.pop()
        note = joined(([(text, "muted")] for text in texts), " · ")
        body = key + self.chart.lines(None if subject.has_own_axis else view.cursor)
        axis = self.chart.axis()
        return framed(body, width, height, title, note=note, bottom=axis, focused=focused)

    def _age(self, points: list[Point | None]) -> str:
        """The steps that the title's values come from, unless that is the one being looked at. In
        mid-step, the status line has a microbatch's value, and the title an earlier step's."""
        view, steps = self._view, {point.step for point in points if point}
        pause = view.state.pause if view.cursor is None else None
        now = pause.step if pause else view.cursor
        if now is None or not steps:
            return ""
        if max(steps) < now:
            return f"step {max(steps)}"
        is_mid_step = pause is not None and pause.point == "backward"
        return f"steps {now - 1}, {now}" if is_mid_step and now - 1 in steps else ""

    def _look_of(self, subject: Subject, window: tuple[int, int] | None, width: int) -> Look:
        log, smooth = self._looks.of(subject)
        if window is None:
            last = max(point.step for trace in self._traces for point in trace.points)
            return Look(0, max(math.ceil(last), 1), log, smooth, subject.text)
        skipped = metrics.skipped_steps(self._view, width, *window) if subject.shows_skips else []
        flags = [(finding.step, mark(finding)) for finding in reversed(self._view.findings)]
        spikes = metrics.spike_steps(self._view, subject, *window)
        return Look(*window, log, smooth, subject.text, skipped, flags, spikes)

    def _value(self, subject: Subject, series: Series, point: Point | None) -> Span:
        if point is None or not math.isfinite(point.value):
            return figure(point.value if point else None)
        sign = metrics.is_approximate(self._view, series)
        return sign + subject.text(point.value, 3), "italic" if sign else "bold"


def _with_clip(title: Line, limit: str, width: int) -> Line:
    whole: Line = [*title, (f", clipped to {limit}", "muted")]
    return whole if width_of(whole) <= width else [*title, (f" → {limit}", "muted")]


def _shortened(title: Line, width: int) -> Line:
    """The name gives way to the value."""
    (name, role), *rest = title
    excess = width_of(title) - width
    return [(name[: max(len(name) - excess - 1, 1)] + "…", role), *rest] if excess > 0 else title


class ChartPanel(Panel, can_focus=True):
    def __init__(self, view: View, looks: Looks, subject: Subject | None) -> None:
        super().__init__()
        self.subject = subject
        self._view = view
        self._looks = looks
        self._box = ChartBox(view, looks)

    def inputs(self) -> Hashable:
        look = self.subject and self._looks.of(self.subject)
        return self._view.stamp, self._view.window(), self.subject, look, self._looks.shared_legend

    def draw(self, width: int, height: int) -> list[Line]:
        return self._box.draw(self.subject, width, height, self.has_focus) if self.subject else []

    def _step_under(self, event: events.MouseEvent) -> int | None:
        return self._box.chart.step_at(event.x - 1) if self._box.chart else None

    def on_click(self, event: events.Click) -> None:
        if event.y > 0 and (step := self._step_under(event)) is not None:
            self._view.go_to(step)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        event.stop()
        self._view.zoom(WHEEL_ZOOM, self._step_under(event))

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        event.stop()
        self._view.zoom(1 / WHEEL_ZOOM, self._step_under(event))


class Charts(Grid):
    def __init__(self, view: View) -> None:
        super().__init__()
        self.looks = Looks()
        self.subjects = list(metrics.MAIN)
        self.panels = [ChartPanel(view, self.looks, None) for _ in range(MAX_CHARTS)]
        self.capacity = len(metrics.MAIN)
        self.alone: ChartPanel | None = None  # the one that fills the screen
        self._view = view
        self._page = 0
        self._frame = -1

    def compose(self) -> ComposeResult:
        yield from self.panels

    @property
    def pages(self) -> tuple[int, int]:
        """This page's number, and how many there are."""
        return self._page + 1, math.ceil(len(self.subjects) / self.capacity)

    def arrange_charts(self) -> None:
        if self._frame != self._view.frame:
            self._frame, self.subjects = self._view.frame, metrics.subjects(self._view)
        self._page = min(self._page, self.pages[1] - 1)
        page = self.subjects[self._page * self.capacity :][: self.capacity]
        if len(page) > len(metrics.MAIN) + 1:
            page[2:5] = page[4], page[2], page[3]  # the first four keep their square
        for index, panel in enumerate(self.panels):
            if panel is not self.alone:
                panel.subject = page[index] if index < len(page) else None
            panel.display = panel is self.alone if self.alone else panel.subject is not None
        count = 1 if self.alone else len(page)
        columns = math.ceil(count / 2)
        if (self.styles.grid_size_columns, self.styles.grid_size_rows) != (columns, min(count, 2)):
            self.styles.grid_size_columns, self.styles.grid_size_rows = columns, min(count, 2)

    def share_legend(self, width: int) -> Line:
        """The legend that most charts have in common, if it fits in `width`."""
        series = metrics.series_of(self._view, metrics.MAIN[0])[0] if width else []
        line = joined([Trace(s.name, (), s.colour).symbol, (f" {s.name}", "muted")] for s in series)
        fits = len(series) > 1 and width_of(line) <= width
        self.looks.shared_legend = tuple(s.name for s in series) if fits else ()
        return line if fits else []

    def turn(self, direction: int) -> None:
        if self.alone and self.alone.subject in self.subjects:
            index = self.subjects.index(self.alone.subject) + direction
            self.alone.subject = self.subjects[index % len(self.subjects)]
        elif self.pages[1] == 1:
            self._view.say("There are no more charts.", "muted")
        else:
            self._page = (self._page + direction) % self.pages[1]

    def bring_up(self, subject: Subject) -> ChartPanel:
        self.alone = None
        self._page = self.subjects.index(subject) // self.capacity
        self.arrange_charts()
        return next(panel for panel in self.panels if panel.subject == subject)
