"""What each layer gives out, in forward order, and how that has changed over the run."""

from collections.abc import Callable

from engine.records.layers import MAX_LAYER_CALLS, Layers
from engine.records.run import Finding
from engine.records.spikes import Spike

from ...text import MISSING, number
from ..numbers import figure
from ..spans import Line, Span
from ..view import View, mark
from ..widgets.columns import Column
from .findings import SUSPICION
from .table import TREND_POINTS, TablePane, trend
from .tree import Node, findings_of, magnitude, natural, urgency

RULE = "dead-units"  # the one whose subjects are layers
# The title of each column of numbers, and its field in the record.
FIELDS = {
    "rms": "rms",
    "max": "abs_max",
    "zero": "zero_share",
    "saturated": "saturated_share",
    "gradient": "grad_rms",
}
HISTORY = "over time"
ROOMY_CELLS = 100


class Layer(Node):
    """A layer, or a module with the greatest values among its layers."""

    values: tuple[float | None, ...]  # in the order of `FIELDS`
    spike: Spike | None = None  # in which it was the first to jump


def _by_value(at: int) -> Callable[[Layer], float]:
    return lambda layer: magnitude(layer.values[at])


class LayersPane(TablePane[Layer]):
    TITLE = "Layers"
    HINTS = (("/", "filter"), ("o", "sort"), ("v", "fold"), ("z", "full screen"))
    NOUN = "layer"
    SORTS = {
        **{title: _by_value(at) for at, title in enumerate(FIELDS)},
        "state": lambda layer: (urgency(layer), layer.spike is not None),
        "name": natural,
    }
    LONG_TITLES = {"sat.": "saturated"}

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._record: Layers | None = None
        self._trail: list[tuple[Layers, dict[str, int]]] = []  # each with the places of its names
        self._state_cells = 0

    def gather(self) -> tuple[list[Layer], int | None]:
        view = self.view
        record = next(iter(view.history.snapshots(Layers, view.cursor, view.table_rank)), None)
        if record is not self._record:
            self._record, self._trail = record, self._trail_to(record) if record else []
        if record is None:
            return [], None
        findings: dict[str, tuple[Finding, ...]] = {}
        for finding in (*view.findings, *view.suspicions):
            is_shown = finding.step <= (view.last if view.cursor is None else view.cursor)
            for name in finding.subjects if finding.rule == RULE and is_shown else ():
                findings[name] = (finding,)
        columns = zip(*(getattr(record, field) for field in FIELDS.values()), strict=True)
        layers = [
            Layer(name, name, findings.get(name, ()), (), 0, values)
            for name, values in zip(record.names, columns, strict=True)
        ]
        if (spike := self._spike()) and (layer := _named(layers, spike.layer or "")):
            layer.spike = spike
        return layers, record.step

    def _trail_to(self, record: Layers) -> list[tuple[Layers, dict[str, int]]]:
        latest = _places(record)
        # One that was read back from a long recording is not in the trail.
        earlier = self.view.history.trail(record, TREND_POINTS[1])
        trail = [*(each for each in earlier if each.step < record.step), record]
        return [(each, latest if each.names == record.names else _places(each)) for each in trail]

    def _spike(self) -> Spike | None:
        """That of the step which is looked at."""
        view = self.view
        step = view.last if view.cursor is None else view.cursor
        spikes = (view.spike, *view.spikes)
        return next((s for s in spikes if s and s.step == step and s.layer), None)

    def module_row(self, path: str, members: list[Layer]) -> Layer:
        columns = zip(*(member.values for member in members), strict=True)
        values = tuple(max(column, key=magnitude) for column in columns)
        spike = next(filter(None, (member.spike for member in members)), None)
        return Layer(path, path, findings_of(members), members, 0, values, spike)

    def spotlit(self) -> Layer | None:
        finding = self.view.finding
        chosen = (row for row in self.all if (finding in row.findings if finding else row.spike))
        return next(chosen, None)

    def why_empty(self) -> str:
        if self.view.state.step is None:
            return "Layers appear with the first backward pass."
        return "No layer was seen: they are found in calls of modules, outside compiled functions."

    def notes(self) -> list[str]:
        """Layers are measured only now and then, so even the latest may be old."""
        view, record = self.view, self._record
        if record is None:
            return []
        is_old = view.cursor is None and record.step < view.last
        cut = f"first {MAX_LAYER_CALLS:,} calls"
        return [cut * record.truncated, f"as of step {record.step}" * is_old]

    def rows_arranged(self) -> None:
        marked = (row for row in self.rows if row.findings or row.spike)
        self._state_cells = max((len(self._state(row)[0]) for row in marked), default=0)

    def columns(self, width: int) -> list[Column]:
        is_roomy = width >= ROOMY_CELLS
        return [
            self.numbers("rms", 0, 7),
            self.numbers("max", 1, 7),
            self.numbers("zero", 2, 5),
            self.numbers("saturated" if is_roomy else "sat.", 3, 5),
            self.numbers("gradient", 0),
            Column(HISTORY, len(HISTORY), spare=4, grow_to=TREND_POINTS[1]),
            Column("state", max(self._state_cells, 6), spare=5 * (not self._needs_state)),
        ]

    @property
    def _needs_state(self) -> bool:
        return bool(self._state_cells) or self.sort == "state"

    def cells(self, row: Layer) -> list[Span | Line]:
        rms, abs_max, zero, saturated, gradient = row.values
        shares = _share(zero), _share(saturated)
        numbers = [figure(rms), figure(abs_max), *shares, figure(gradient)]
        return [*numbers, self._history(row), self._state(row)]

    def _history(self, row: Layer) -> Line:
        """Of the column that the rows are sorted by, or else of the rms."""
        field, count = FIELDS.get(self.sort or "", "rms"), len(self._trail)
        cells = 0 if row.members else min(self.cells_of(HISTORY), count)
        shown = (self._trail[count * (n + 1) // cells - 1] for n in range(cells))
        return trend(
            [getattr(each, field)[at[row.name]] if row.name in at else None for each, at in shown]
        )

    def _state(self, row: Layer) -> Span:
        if worst := row.worst:
            sign, role = SUSPICION if worst in self.view.suspicions else mark(worst)
            return f"{sign} {worst.rule}", role
        if row.spike is None:
            return "", ""
        times = row.spike.layer_times
        return "▲ first to jump" + (f" ×{number(times, 2)}" if times else ""), "warning bold"


def _places(record: Layers) -> dict[str, int]:
    return {name: at for at, name in enumerate(record.names)}


def _named(layers: list[Layer], name: str) -> Layer | None:
    """A spike names the holder of a weight. That may be without its model's name, or may never be
    called, as an attention's `out_proj` is not; then the module around it is meant."""
    while name:
        exact = (layer for layer in layers if layer.name == name)
        in_a_model = (layer for layer in layers if layer.name.partition(".")[2] == name)
        if layer := next(exact, None) or next(in_a_model, None):
            return layer
        name = name.rpartition(".")[0]
    return None


def _share(share: float | None) -> Span:
    """It reads 0% or 100% only if it is exactly that."""
    if share is None:
        return MISSING, "muted"
    if 0 < share < 0.01 or 0.99 < share < 1:
        return ("<1%" if share < 0.01 else ">99%"), ""
    return f"{share:.0%}", "bold" * (share == 1)
