"""Draws a chart as SVG, with leather. The page's style sheet gives the colours and the fonts."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import leather
from markupsafe import Markup

from .... import wording
from ....text import byte_size, clean, number
from .charts import Chart, Trace

WIDTH, HEIGHT = 376, 160  # of the plot
LEFT, TOP, RIGHT, BOTTOM = 64, 18, 20, 26  # room for the labels, and for the marks above the plot
MARKS_ABOVE = -10
TICKS = 6  # about so many on an axis, at most
MARK_SPACING = 4  # closer marks would hide each other
MAX_GUIDES = 5  # lines down from the marks of one kind; of more marks, only the first has one
MAX_DOTS = 40  # a trace with more points is only a line
MAX_TIP_CHARACTERS = 120
LOG_RATIO = 30  # a peak this far above the median would flatten the rest on a linear scale
FLAT = 1e-5  # a smaller share of the values is rounding
SMALLEST, LARGEST = 1e-300, 1e300  # beyond these, the arithmetic of a scale would fail

Kind = Literal["linear", "log", "steps", "bytes"]
Pair = tuple[float, float | None]  # a step, and a value or a gap


class Drawing(NamedTuple):
    svg: Markup
    is_log: bool
    marks: list[str]  # the kinds that it has, for the legend


class _Scale(leather.Scale):
    """Linear or logarithmic. Unlike leather's own, it rounds positions, which keeps paths short."""

    def __init__(self, low: float, high: float, kind: Kind) -> None:
        self._kind = kind
        low, high = self._warp(low), self._warp(high)
        if kind == "log":
            low, high = math.floor(low), math.floor(high) + 1
        elif kind == "steps":
            high = max(high, low + 1, math.nextafter(low, math.inf))
        elif kind == "bytes":  # from zero, or else a few stray pages would look like a leak
            low, high = min(low, 0), max(high * 1.1, 1)
        elif high - low <= FLAT * abs(high) + SMALLEST:
            margin = 1 if abs(high) <= SMALLEST else abs(high) / 2
            low, high = (0 if low == 0 else low - margin), high + margin
        stride = _round_stride(high - low, kind)
        first, last = math.ceil(low / stride), math.floor(high / stride)
        if kind == "linear":  # out to a tick, so that every value lies between two labels
            first, last = math.floor(low / stride), math.ceil(high / stride)
            low, high = first * stride, last * stride
        self._low, self._high = low, high
        self._ticks = [n * stride for n in range(first, last + 1)]

    def _warp(self, value: float) -> float:
        if self._kind == "log":
            return math.log10(min(max(value, SMALLEST), LARGEST))
        return min(max(value, -LARGEST), LARGEST)

    def project(self, value: float, range_min: float, range_max: float) -> float:
        share = (self._warp(value) - self._low) / (self._high - self._low)
        return round(range_min + share * (range_max - range_min), 1)

    def ticks(self) -> list[float]:
        return [10.0**tick for tick in self._ticks] if self._kind == "log" else self._ticks


def _round_stride(span: float, kind: Kind) -> float:
    rough = max(span / TICKS, 0 if kind == "linear" else 1)
    unit = 1024 ** math.floor(math.log(rough, 1024)) if kind == "bytes" else 1
    power = unit * 10 ** math.floor(math.log10(rough / unit))
    return next((power * factor for factor in (1, 2, 5) if power * factor >= rough), power * 10)


class _Plot:
    def __init__(self, x: _Scale, y: _Scale) -> None:
        self.x, self.y = x, y
        box = f"{-LEFT} {-TOP} {LEFT + WIDTH + RIGHT} {TOP + HEIGHT + BOTTOM}"
        self.svg = Element("svg", viewBox=box, role="img")
        self.marks: list[str] = []

    def axis(self, side: str, scale: _Scale, label: Callable[[float, int], str]) -> None:
        """With the fewest digits that tell its ticks apart."""
        ticks = scale.ticks()
        distinct = (n for n in range(3, 8) if len({label(t, n) for t in ticks}) == len(ticks))
        digits = next(distinct, 3)
        axis = leather.Axis(tick_formatter=lambda value, *_: label(value, digits))
        self.svg.append(axis.to_svg(WIDTH, HEIGHT, scale, side))

    def add(self, shape: Any, points: Sequence[Pair], classes: str) -> Element:
        if all(value is None for _, value in points):
            return Element("g")
        group = shape.to_svg(WIDTH, HEIGHT, self.x, self.y, leather.Series(points), None)
        group.set("class", classes)
        self.svg.append(group)
        return group

    def trace(self, trace: Trace, colour: int) -> None:
        """The line is each bucket's mean, and the band behind it reaches its extremes."""
        middles = [((bucket.first + bucket.last) / 2, bucket) for bucket in trace.buckets]
        finite = [(step, bucket) for step, bucket in middles if bucket.mean is not None]
        if any(bucket.low != bucket.high for _, bucket in finite):
            outline = [(step, bucket.high) for step, bucket in finite]
            outline += [(step, bucket.low) for step, bucket in reversed(finite)]
            self.add(leather.Line("currentColor"), outline, f"band c{colour}")
        means = [(step, bucket.mean) for step, bucket in middles]
        self.add(leather.Line("currentColor"), means, f"line c{colour}")
        if len(finite) <= MAX_DOTS:
            radius = 3 if trace.is_evaluation or len(finite) == 1 else 1.5
            self.add(leather.Dots("currentColor", radius), means, f"c{colour}")

    def mark(self, kind: str, marks: Iterable[tuple[int, float | None, str]]) -> None:
        """Each has a step, a value and a tip. Those with no value stand above the plot."""
        kept: dict[float, tuple[int, float | None, str]] = {}
        for mark in marks:
            if 0 <= (x := self.x.project(mark[0], 0, WIDTH)) <= WIDTH:
                kept.setdefault(x // MARK_SPACING, mark)
        self.marks += [kind] * bool(kept)
        points = [(step, value or 0.0) for step, value, _ in kept.values()]
        dots = self.add(leather.Dots("currentColor", 4), points, kind)
        for at, (dot, (_, value, tip)) in enumerate(zip(list(dots), kept.values(), strict=True)):
            SubElement(dot, "title").text = clean(tip)[:MAX_TIP_CHARACTERS]
            if value is None:
                dot.set("cy", str(MARKS_ABOVE))
                if at == 0 or len(kept) <= MAX_GUIDES:
                    SubElement(dots, "path", d=f"M {dot.get('cx')} {MARKS_ABOVE} V {HEIGHT}")


def draw(chart: Chart) -> Drawing:
    buckets = [bucket for trace in chart.traces for bucket in trace.buckets]
    spikes = sorted((s for s in chart.spikes if math.isfinite(s.value)), key=lambda s: -s.value)
    values = [value for b in buckets for value in (b.low, b.high) if value is not None]
    values += [spike.value for spike in spikes]
    low, high = min(values, default=0), max(values, default=0)
    is_log = low > 0 and (chart.prefers_log or high > LOG_RATIO * statistics.median(values))
    kind: Kind = "log" if is_log else "bytes" if chart.is_bytes else "linear"
    plot = _Plot(_Scale(*chart.steps, "steps"), _Scale(low, high, kind))
    plot.svg.set("aria-label", f"{clean(chart.title)[:MAX_TIP_CHARACTERS]}, by step")
    plot.axis("bottom", plot.x, _step_label)
    if values:
        plot.axis("left", plot.y, (lambda size, _: byte_size(size)) if chart.is_bytes else number)
    else:
        middle = {"x": str(WIDTH / 2), "y": str(HEIGHT / 2), "text-anchor": "middle"}
        SubElement(plot.svg, "text", middle).text = "no finite value"
    for colour, trace in enumerate(chart.traces):
        plot.trace(trace, colour)
    plot.mark("skipped", ((step, None, f"step {step} was skipped") for step in chart.skipped))
    plot.mark("finding", ((f.step, None, f"step {f.step}: {f.rule}") for f in chart.findings))
    bad = (bucket.non_finite for bucket in buckets if bucket.non_finite)
    plot.mark("non-finite", ((step, None, f"step {step}: {number(value)}") for step, value in bad))
    plot.mark(
        "spike", ((s.step, s.value, f"step {s.step}: {wording.spike_size(s)}") for s in spikes)
    )
    for element in plot.svg.iter():
        for name in ("font-family", "font-size", "stroke-width"):
            element.attrib.pop(name, None)
    # ElementTree has escaped all text, and all attributes.
    return Drawing(Markup(tostring(plot.svg, encoding="unicode")), is_log, plot.marks)


def _step_label(step: float, digits: int) -> str:
    for size, suffix in ((10**6, "M"), (10**3, "k")):
        if step >= max(size, 10_000):
            return number(step / size, digits) + suffix
    return f"{step:.0f}"
