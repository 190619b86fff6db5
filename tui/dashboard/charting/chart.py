"""Draws traces as lines of text. It takes any floats, NaN and Inf included."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from ...text import number
from ..numbers import BAD
from ..spans import Line, Span, joined, tail, width_of
from ..theme import series_role
from .braille import DOTS_ACROSS, Dot, Stroke, rasterize
from .scale import Scale, step_ticks

SYMBOLS = "●■◆○□★☆◇"  # tell overlaid lines apart without colour
SKIPPED = "▿"
SPIKE = "▲"
CELLS_A_MARKED_POINT = 4  # with less room, the symbols of a trace's points would hide the others
BLANK_BRAILLE = 0x2800
CELLS_A_TICK = 7
MAX_TICKS = 10
SMOOTHING_SHARE = 0.04  # of the points on screen: the time constant of the moving average
MIN_SMOOTHING_POINTS = 3
MIN_LEGEND_NAME = 9


@dataclass(frozen=True)
class Point:
    """One step, or several that share a column. NaN stands for "no finite value"."""

    step: float
    low: float
    high: float
    mean: float
    non_finite: bool = False


@dataclass(frozen=True)
class Trace:
    name: str
    points: Sequence[Point]
    colour: int = 0
    limit: bool = False  # a threshold, which is drawn dashed and behind the data
    marks_points: bool = False  # it is measured now and then, so each point gets the symbol

    @property
    def symbol(self) -> Span:
        if self.limit:
            return "╌", "warning"
        return SYMBOLS[self.colour % len(SYMBOLS)], series_role(self.colour)


@dataclass(frozen=True)
class Look:
    first: int
    last: int
    log: bool = False
    smooth: bool = False
    text: Callable[[float, int], str] = number
    skipped: Sequence[float] = ()  # steps
    flags: Sequence[tuple[int, Span]] = field(default=())  # marks on the step axis
    spikes: Sequence[int] = ()  # steps


class Chart:
    def __init__(self, traces: Sequence[Trace], look: Look, width: int, height: int) -> None:
        self._look = look
        values = (v for trace in traces for p in trace.points for v in (p.low, p.high))
        self._scale = Scale(values, height, look.log)
        self._labels = self._scale.labels(look.text)
        self.gutter = min(max(map(len, self._labels.values()), default=0) + 1, width - 1)
        self._width, self._height = width - self.gutter, height
        self._cells: list[list[Span]] = [[(" ", "")] * self._width for _ in range(height)]
        data = [trace for trace in traces if not trace.limit]
        for trace in traces:
            if trace.limit:
                self._dash(trace)
            elif look.smooth:
                self._stroke(trace.points, "faint")  # behind, so that a spike still shows
        drawn = [smoothed(trace.points) if look.smooth else trace.points for trace in data]
        for trace, points in zip(data, drawn, strict=True):
            self._stroke(points, series_role(trace.colour))
        for index, (trace, points) in enumerate(zip(data, drawn, strict=True)):
            finite = list(filter(_is_finite, points))
            if trace.marks_points and len(finite) * CELLS_A_MARKED_POINT <= self._width:
                self._tag(finite, trace.symbol)
            elif finite and (len(data) > 1 or len(points) == 1):
                self._tag([finite[(index + 1) * len(finite) // (len(data) + 1)]], trace.symbol)
        for x in set(map(self.column, look.spikes)):
            peak = next((y for y, cells in enumerate(self._cells) if cells[x][0] != " "), 0)
            self._cells[max(peak - 1, 0)][x] = (SPIKE, "accent bold")
        for step in look.skipped:
            x = self.column(step)  # in the highest free cell, so that it hides no spike
            free = (cells for cells in self._cells if cells[x][0] in (" ", SKIPPED))
            next(free, self._cells[-1])[x] = (SKIPPED, "warning bold")
        for point in (point for trace in data for point in trace.points if point.non_finite):
            self._cells[0][self.column(point.step)] = (BAD, "error bold")

    def _across(self, step: float) -> int:
        share = (step - self._look.first) / max(self._look.last - self._look.first, 1)
        return round(min(max(share, 0.0), 1.0) * (self._width * DOTS_ACROSS - 1))

    def column(self, step: float) -> int:
        return self._across(step) // DOTS_ACROSS

    def step_at(self, x: int) -> int:
        share = min(max((x - self.gutter) / max(self._width - 1, 1), 0.0), 1.0)
        return self._look.first + round(share * (self._look.last - self._look.first))

    def _strokes(self, points: Sequence[Point]) -> tuple[Stroke, ...]:
        """A line passes through both extremes of each point, and breaks where there is none."""
        strokes = []
        for finite, run in groupby(points, _is_finite):
            dots: list[Dot] = []
            for x, column in groupby(run if finite else (), lambda p: self._across(p.step)):
                values = [value for point in column for value in (point.low, point.high)]
                ends = (min(values), max(values))
                before = dots[-1][1] if dots else 0
                for y in sorted(set(map(self._scale.dot, ends)), key=lambda y: abs(y - before)):
                    if len(dots) > 1 and dots[-1][1] == dots[-2][1] == y:
                        dots.pop()  # plotext's cost is by the dot
                    dots.append((x, y))
            if dots:
                strokes.append(tuple(dots))
        return tuple(strokes)

    def _stroke(self, points: Sequence[Point], role: str) -> None:
        rows = rasterize(self._strokes(points), self._width, self._height)
        for cells, row in zip(self._cells, rows, strict=True):
            for x, glyph in enumerate(row):
                if glyph != " ":
                    below, below_role = cells[x]
                    merge = ord(below) > BLANK_BRAILLE and below_role != "faint"
                    cells[x] = (chr(ord(glyph) | ord(below)) if merge else glyph, role)

    def _dash(self, trace: Trace) -> None:
        points = [(self.column(p.step), p.high) for p in trace.points if _is_finite(p)]
        for index, (start, value) in enumerate(points):
            end = points[index + 1][0] if index + 1 < len(points) else self._width
            for x in range(start, end):
                self._cells[self._scale.row(value)][x] = trace.symbol

    def _tag(self, points: Sequence[Point], symbol: Span) -> None:
        for point in points:
            self._cells[self._scale.row(point.mean)][self.column(point.step)] = symbol

    def lines(self, cursor: int | None = None) -> list[Line]:
        inside = cursor is not None and self._look.first <= cursor <= self._look.last
        at = self.column(cursor) if cursor is not None and inside else None
        lines = []
        for y, cells in enumerate(self._cells):
            if at is not None:
                glyph, role = cells[at]
                crossed = ("│", "muted") if glyph == " " else (glyph, f"{role} selected")
                cells = [*cells[:at], crossed, *cells[at + 1 :]]
            label = self._labels.get(y, "")[: max(self.gutter - 1, 0)]
            lines.append(
                [((label + " ").rjust(self.gutter)[: self.gutter], "muted"), *_runs(cells)]
            )
        return lines

    def axis(self) -> Line:
        """Step numbers and flags. The gaps between them have no role."""
        cells: list[Span] = [(" ", "")] * (self.gutter + self._width)
        for step, flag in self._look.flags:
            if self._look.first <= step <= self._look.last:
                cells[self.gutter + self.column(step)] = flag
        count = min(max(self._width // CELLS_A_TICK, 2), MAX_TICKS)
        for step in step_ticks(self._look.first, self._look.last, count):
            label = f"{step // 1000}k" if step and step % 1000 == 0 else str(step)
            at = self.gutter + self.column(step)
            # Centred, or else beside a flag that stands in its way.
            for start in (at - len(label) // 2, at - len(label) - 1, at + 2):
                start = min(start, len(cells) - len(label))
                near = cells[max(start - 1, 0) : start + len(label) + 1]
                if start >= 0 and not any(role for _, role in near):
                    cells[start : start + len(label)] = [(digit, "muted") for digit in label]
                    break
                if any(role == "muted" for _, role in near):
                    break
        return _runs(cells)


def _is_finite(point: Point) -> bool:
    return math.isfinite(point.low) and math.isfinite(point.high) and math.isfinite(point.mean)


def _runs(cells: list[Span]) -> Line:
    return [
        ("".join(glyph for glyph, _ in run), role)
        for role, run in groupby(cells, lambda cell: cell[1])
    ]


def smoothed(points: Sequence[Point]) -> list[Point]:
    """A moving average with no bias towards its start."""
    keep = 1 - 1 / max(len(points) * SMOOTHING_SHARE, MIN_SMOOTHING_POINTS)
    average = weight = 0.0
    result = []
    for point in points:
        if _is_finite(point):
            weight = weight * keep + 1
            average = average * (1 - 1 / weight) + point.mean / weight
            point = Point(point.step, average, average, average, point.non_finite)
        result.append(point)
    return result


def legend(entries: Sequence[tuple[Trace, Span]], width: int, rows: int) -> list[Line]:
    """Each trace's symbol, name and value. Values go first if room is short, then names shrink."""

    def flow(name_width: int, values: bool, gap: str) -> list[Line]:
        lines: list[Line] = [[]]
        for trace, value in entries:
            entry = [trace.symbol, (" " + tail(trace.name, name_width), "muted")]
            entry += [(" ", ""), value] if values else []
            if lines[-1] and width_of(lines[-1]) + len(gap) + width_of(entry) > width:
                lines.append([])
            lines[-1] = joined([lines[-1], entry], gap)
        return lines

    shared = max(width // -(-len(entries) // rows) - 3, MIN_LEGEND_NAME)
    for choice in ((width, True, "  "), (width, False, " "), (shared, False, " ")):
        lines = flow(*choice)
        if len(lines) <= rows and all(width_of(line) <= width for line in lines):
            return lines
    *whole, last = lines[:rows]
    return [*whole, [*last, (" …", "muted")]]
