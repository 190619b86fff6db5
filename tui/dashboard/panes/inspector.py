"""One parameter in detail. Its values are fetched from the paused script."""

import math
from collections.abc import Hashable

from textual import events

from engine.history import ParamRow
from engine.records.inspection import Inspection, TensorView

from ...text import number
from ..charting.chart import Chart, Look, Point, Trace
from ..charting.tensor import INF, NAN, SHADES, ZERO, heat_map, histogram
from ..numbers import figure, shape
from ..session import Session
from ..spans import Line, Span, beside, fit, joined, spread, styled, wrap
from ..view import mark
from ..widgets.columns import Column, Columns
from ..widgets.panel import framed
from .pane import Pane

HISTORIES = {"gradient norm": "grad_norm", "delta": "delta_norm", "weight norm": "weight_norm"}
HISTORY_SHARE = 0.42  # of the rows that the statistics leave
MAX_FINDINGS = 2
MIN_PICTURE_ROWS = 3


class Inspector(Pane):
    TITLE = "Inspector"
    HINTS = (("esc", "back"), ("↑↓", "choose a tensor"))

    def __init__(self, session: Session) -> None:
        super().__init__(session.view)
        self._session = session
        self._param: ParamRow | None = None
        self._rank = 0
        self._role: str | None = None  # None: the first with a bad value, or else the first
        self._roles: list[str] = []
        self._shown = 0
        self._first_role_y = 0
        self._asked: Hashable = None
        self._request: int | None = None

    def open(self, param: ParamRow, rank: int) -> None:
        self._param, self._rank, self._role, self._asked = param, rank, None, None

    def inputs(self) -> Hashable:
        return self.view.stamp, self.view.window(), self._param and self._param.id, self._asked

    def fetch(self) -> None:
        """Asks again at each new pause, and after Python that may have changed the values."""
        session, history = self._session, self.view.history
        pause = history.state(self._rank).pause
        wanted = (history, pause, tuple(session.exchanges[-1:]))
        if self._param and wanted != self._asked:
            self._asked, self._request = wanted, None
            if pause and session.controls and not session.restarting:
                self._request = session.controls.inspect(self._param.id, self._rank)

    def _values(self) -> list[TensorView] | str:
        """Or else the reason why there are none."""
        if self._session.is_over:
            return "Values are fetched from a paused script. Of this one, only its history is left."
        if self._request is None:
            return "Values are fetched while the script is paused: press space."
        answer = self.view.history.answer(self._request)
        if not isinstance(answer, Inspection):
            return "Fetching the values…"
        return answer.views or answer.error or "This parameter has no values to show."

    def draw(self, width: int, height: int) -> list[Line]:
        if self._param is None:
            return []
        lines = self._heading(self._param, width)
        values = self._values()
        self._roles = [] if isinstance(values, str) else [tensor.role for tensor in values]
        if isinstance(values, str):
            lines += wrap(values, width - 1, "muted", " ")
            return lines + self._history(self._param, width, height - len(lines))
        bad = next((tensor for tensor in values if tensor.nans or tensor.infs), values[0])
        chosen = next((tensor for tensor in values if tensor.role == self._role), bad)
        self._shown, self._first_role_y = values.index(chosen), len(lines) + 1
        lines += _statistics(values, chosen, width)
        left = height - len(lines)
        history_rows = round(left * HISTORY_SHARE) if left >= 3 * MIN_PICTURE_ROWS else 0
        if left - history_rows >= MIN_PICTURE_ROWS:
            lines += _pictures(chosen, width, left - history_rows)
        return lines + self._history(self._param, width, history_rows)

    def _heading(self, param: ParamRow, width: int) -> list[Line]:
        view, info = self.view, param.info
        facts = [shape(info.shape), info.dtype, info.device]
        facts += [f"rank {self._rank}"] * (len(view.ranks) > 1)
        past = view.cursor is not None and self._request is not None and view.cursor < view.last
        now: Line = [(f"values are of step {view.last} ", "warning")] if past else []
        title = [(" " + param.name, "accent bold"), ("  " + " · ".join(facts), "muted")]
        lines = [spread(title, now, width)]
        mine = (f for f in view.findings if self._rank in (f.rank, *f.ranks))
        for finding in [f for f in mine if param.id in f.params][:MAX_FINDINGS]:
            sign, role = mark(finding)
            lines.append([(f" {sign} {finding.rule}  ", role), (finding.message, "")])
        return lines

    def _history(self, param: ParamRow, width: int, height: int) -> list[Line]:
        if height < MIN_PICTURE_ROWS or width < 4 * len(HISTORIES):
            return []
        view = self.view
        first, last = view.window()
        points = view.history.parameter_history(param.id, self._rank)
        blocks = []
        for index, (title, field) in enumerate(HISTORIES.items()):
            part = (width + index) // len(HISTORIES)
            known = [(p.step, value) for p in points if (value := getattr(p, field)) is not None]
            before = [value for step, value in known if view.cursor is None or step <= view.cursor]
            inside = [(step, value) for step, value in known if first <= step <= last]
            trace = Trace(title, _reduced(inside, 2 * part))
            chart = Chart([trace], Look(first, last), part - 2, height - 2)
            value = figure(before[-1] if before else None, param.estimated and title == "delta")
            heading = joined([[(title, "bold")], [value]])
            lines = framed(chart.lines(view.cursor), part, height, heading, bottom=chart.axis())
            blocks.append((lines, part))
        return beside(blocks, height)

    def action_move(self, by: int) -> None:
        if self._roles:
            self._role = self._roles[min(max(self._shown + by, 0), len(self._roles) - 1)]
            self.redraw()

    def on_click(self, event: events.Click) -> None:
        if 0 <= event.y - self._first_role_y < len(self._roles):
            self.action_move(event.y - self._first_role_y - self._shown)


def _reduced(samples: list[tuple[int, float]], count: int) -> list[Point]:
    stride = max(math.ceil(len(samples) / count), 1)
    points = []
    for start in range(0, len(samples), stride):
        run = samples[start : start + stride]
        finite = [value for _, value in run if math.isfinite(value)]
        low, high = min(finite, default=math.nan), max(finite, default=math.nan)
        points.append(Point(run[-1][0], low, high, low / 2 + high / 2, len(finite) < len(run)))
    return points


def _count(count: int, role: str) -> Span:
    return (str(count) if count < 10**6 else number(count, 2), role if count else "muted")


def _statistics(tensors: list[TensorView], chosen: TensorView, width: int) -> list[Line]:
    longest = max(len(tensor.role) for tensor in tensors)
    counts = {
        "zeros": [_count(tensor.zeros, "") for tensor in tensors],
        "NaN": [_count(tensor.nans, "error bold") for tensor in tensors],
        "Inf": [_count(tensor.infs, "error bold") for tensor in tensors],
    }
    columns = Columns(
        [
            Column("", min(longest, 11), grow_to=longest),
            Column("shape", max(len(shape(tensor.shape)) for tensor in tensors) + 4, spare=4),
            Column("dtype", 8, spare=3),
            *(Column(title, 8, right=True) for title in ("min", "max")),
            *(Column(title, 8, right=True, spare=1) for title in ("mean", "std")),
            Column("norm", 8, right=True, spare=2),
            *(
                Column(title, max(len(title), *(len(text) for text, _ in cells)), right=True)
                for title, cells in counts.items()
            ),
        ],
        width - 3,
    )
    lines = [[("  ", ""), *columns.header()]]
    for index, tensor in enumerate(tensors):
        figures = (tensor.low, tensor.high, tensor.mean, tensor.std, tensor.norm)
        cells = [
            (tensor.role, "bold"),
            (shape(tensor.shape), "muted"),
            (tensor.dtype, "muted"),
            *(figure(value, tensor.estimated) for value in figures),
            *(cells[index] for cells in counts.values()),
        ]
        line = fit([("❯ " if tensor is chosen else "  ", "key"), *columns.row(cells)], width)
        lines.append(styled(line, "selected") if tensor is chosen else line)
    return lines


def _pictures(tensor: TensorView, width: int, height: int) -> list[Line]:
    left = width // 2
    right = width - left
    sampled = [("from a sample", "muted")] if tensor.estimated else None
    ends = spread([figure(tensor.low)], [figure(tensor.high)], left - 2)
    ends = [(text, role or "muted") if text.strip() else (text, "") for text, role in ends]
    bars = histogram(tensor.histogram, left - 2, height - 2) or [[(" no finite values", "muted")]]
    title: Line = [(f"histogram of {tensor.role}", "bold")]
    key: Line = [(" ", "")]
    for symbol, meaning in (
        (ZERO, "0"),
        ((SHADES, "series-2"), "size"),
        (NAN, "NaN"),
        (INF, "Inf"),
    ):
        key += [(" ", "muted"), symbol, (f" {meaning} ", "muted")]
    cells = heat_map(tensor.heat, right - 2, height - 2)
    heading: Line = [("heat map", "bold"), ("  " + shape(tensor.shape), "muted")]
    blocks = [
        (
            framed(
                bars, left, height, title, note=sampled, bottom=ends if tensor.histogram else None
            ),
            left,
        ),
        (framed(cells, right, height, heading, note=sampled, bottom=key), right),
    ]
    return beside(blocks, height)
