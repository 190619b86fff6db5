"""What autograd keeps for the backward pass: by module, by op, and tensor by tensor."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

from engine.records.autograd import SavedTensor, SavedTensors

from ...text import MISSING, byte_size
from ..numbers import meter, shape
from ..spans import Line, Span, fit, joined, wrap
from ..view import View
from ..widgets.columns import Column, Columns
from .pane import Pane, Row

OUTSIDE = "(no module)"
GAP = 3
THREE_ACROSS_CELLS = 150
MAX_GRAPHS = 8


class Memory(Pane):
    TITLE = "Memory"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._laid_out: tuple[list[SavedTensors], int] | None = None
        self._rows: list[Row] = []

    def draw(self, width: int, height: int) -> list[Line]:
        view = self.view
        graphs = view.history.saved_tensors(view.cursor, view.table_rank)
        graphs = [graph for graph in graphs if view.track in (None, *graph.tracks)][-MAX_GRAPHS:]
        self.note_origin(None)
        if self._laid_out != (graphs, width):
            self._laid_out = (graphs, width)
            self._rows = [row for graph in graphs for row in self._graph(graph, width - 2)][:-1]
        rows = [*self._devices(), *self._rows]
        if not rows:
            return self.empty("Saved tensors appear with the first backward pass.", width)
        return self.sheet(rows, width, height)

    def _devices(self) -> list[Row]:
        view, rows = self.view, []
        for key in view.history.series("allocated_bytes", view.rank):
            line: Line = [(key.name, "bold")]
            for label in ("allocated", "peak"):
                point = view.history.value(key._replace(metric=f"{label}_bytes"), view.cursor)
                line += [(f"  {label} ", "muted"), (byte_size(point and point.value), "")]
            rows.append(line)
        return list(rows)

    def _graph(self, graph: SavedTensors, width: int) -> list[Row]:
        view = self.view
        names = {track.track: track.name for track in view.history.tracks(view.table_rank)}
        owner = " + ".join(names.get(track, "") for track in graph.tracks if len(names) > 1)
        weights = sum(tensor.saved_bytes for tensor in graph.tensors if tensor.is_weight)
        activations = sum(tensor.saved_bytes for tensor in graph.tensors) - weights
        unlisted = graph.saved_bytes - weights - activations
        total = "at least " * bool(graph.blind_spots) + byte_size(graph.saved_bytes)
        parts = {"activations": activations, "weights": weights, "smaller tensors": unlisted}
        summary = [
            [(f"{owner}: " if owner else "", "bold"), (total, "bold"), (" saved", "")],
            *([(f"{label} ", "muted"), (byte_size(n), "")] for label, n in parts.items() if n > 0),
            [(f"in step {graph.step}", "muted")],
        ]
        rows: list[Row] = [joined(summary, " · ")]
        for reason in graph.blind_spots:
            rows += wrap(f"? cannot see: {reason}", width, "warning")
        wide = width >= THREE_ACROSS_CELLS
        part = (width - 2 * GAP) * 27 // 100 if wide else (width - GAP) // 2
        blocks = [
            (_totals("module", graph.tensors, lambda t: t.module or OUTSIDE, part), part),
            (_totals("op", graph.tensors, lambda t: t.op, part), part),
        ]
        rest = width - 2 * (part + GAP)
        if wide:
            return [*rows, *_across([*blocks, (_tensors(graph.tensors, rest), rest)]), []]
        return [*rows, *_across(blocks), [], *_tensors(graph.tensors, width), []]


def _size(size_bytes: int) -> Span:
    return (byte_size(size_bytes), "") if size_bytes else ("0", "muted")


def _totals(
    title: str, tensors: Sequence[SavedTensor], name_of: Callable[[SavedTensor], str], width: int
) -> list[Row]:
    totals: dict[str, list[int]] = {}
    for tensor in tensors:
        totals.setdefault(name_of(tensor), [0, 0])[tensor.is_weight] += tensor.saved_bytes
    ranked = sorted(totals.items(), key=lambda item: -sum(item[1]))
    longest = max(map(len, totals), default=0)
    columns = Columns(
        [
            Column(f"by {title}", max(min(longest, width - 23), 9), names=tuple(totals)),
            Column("activations", 11, right=True),
            Column("weights", 8, right=True),
            Column("", 4, spare=1, grow_to=12),
        ],
        width,
    )

    def row(name: str, sizes: list[int]) -> Line:
        bar = meter(sum(sizes) / (sum(ranked[0][1]) or 1), columns.widths.get(3, 0))
        return columns.row([(name, ""), *map(_size, sizes), bar[0]])

    return [columns.header(), *(partial(row, *item) for item in ranked)]


def _tensors(tensors: Sequence[SavedTensor], width: int) -> list[Row]:
    def longest(texts: list[str]) -> int:
        return max(map(len, texts), default=0)

    shapes = [shape(tensor.shape) for tensor in tensors]
    modules = [tensor.module or OUTSIDE for tensor in tensors]
    columns = Columns(
        [
            Column("saved in", 8, grow_to=longest(modules), names=tuple(modules)),
            Column("op", 8, grow_to=longest([tensor.op for tensor in tensors])),
            Column("shape", min(max(longest(shapes), 5), 18)),
            Column("dtype", 8),
            Column("size", 8, right=True),
            Column("", 6),
        ],
        width,
    )

    def row(index: int) -> Line:
        tensor = tensors[index]
        names = [(modules[index], ""), (tensor.op or MISSING, ""), (shapes[index], "muted")]
        kind = ("weight" if tensor.is_weight else "", "muted")
        return columns.row([*names, (tensor.dtype, "muted"), _size(tensor.saved_bytes), kind])

    return [columns.header(), *(partial(row, index) for index in range(len(tensors)))]


def _across(blocks: list[tuple[list[Row], int]]) -> list[Row]:
    def row(parts: tuple[Row | None, ...]) -> Line:
        lines = (part() if callable(part) else part or [] for part in parts)
        fitted = (fit(line, width) for line, (_, width) in zip(lines, blocks, strict=True))
        return joined(fitted, " " * GAP)

    return [partial(row, parts) for parts in zip_longest(*(rows for rows, _ in blocks))]
