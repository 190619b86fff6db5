"""Puts the panes on the screen, and decides which of them show."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.widget import Widget

from engine.history import ParamRow
from engine.records.run import Finding
from engine.records.spikes import Spike

from .panes.batch import BatchPane
from .panes.charts import MAX_CHARTS, ChartPanel, Charts
from .panes.findings import Findings
from .panes.header import Header
from .panes.help import Help, Sections
from .panes.inspector import Inspector
from .panes.layers import LayersPane
from .panes.memory import Memory
from .panes.optimizer import Optimizer
from .panes.output import Output
from .panes.pane import Pane
from .panes.parameters import Parameters
from .panes.python import Python
from .panes.setup import SetupPane
from .panes.source import SourcePane
from .panes.table import TablePane
from .panes.time import TimePane
from .panes.twins import Twins
from .session import Session
from .spans import Line
from .tabs import tab_bar
from .widgets.bar import Bar, Item
from .widgets.panel import Panel

WIDE_CELLS = 150  # from here on there is room for six charts
TALL_ROWS = 32  # and from here on, for a legend in each
# What shows a rule's evidence: a pane, or the title of a chart. In a title, "{memory}" is "host" or
# "device". Any other finding turns to its parameters, or else to its line.
SHOWN_BY: dict[str, type[Pane] | str] = {
    "twin-mismatch": Twins,
    "dead-units": LayersPane,
    "vanishing-gradient": Parameters,
    "repeated-data": SourcePane,
    "wrong-labels": SourcePane,
    "loss-divergence": "loss",
    "not-learning": "loss",
    "memory-growth": "{memory} memory",
    "wrong-schedule": "learning rate",
}


class Workspace(Vertical):
    def __init__(self, session: Session, keys: Sections) -> None:
        super().__init__()
        self._session = session
        self._view = view = session.view
        self.header = Header(session)
        self.charts = Charts(view)
        self.findings: Findings = Findings(view)
        self.parameters = Parameters(view, self.inspect)
        self.twins = Twins(view, self.charts.looks)
        self.source = SourcePane(view)
        self.output = Output(view)
        self.python = Python(session)
        self.inspector = Inspector(session)
        self.setup: SetupPane = SetupPane(view)
        self.help: Help = Help(view, keys)
        self.tabs: list[Pane] = [
            *(self.parameters, Optimizer(view), self.twins, Memory(view), self.source, self.output),
            *([self.python] if session.controls else []),
            *(LayersPane(view), BatchPane(session), TimePane(view)),
        ]
        self.tab: Pane = self.parameters
        self.alone: Panel | None = None  # the one that fills the screen
        self._top = Horizontal(self.charts, self.findings, id="top")
        self._tab_bar = Bar(self._tab_items, id="tabs")
        self._panes = [*self.tabs, self.inspector, self.help]
        self._seen = (0, False, False)
        self._arrange_panes()

    def compose(self) -> ComposeResult:
        yield from (self.header, self.setup, self._top, self._tab_bar, *self._panes)

    def on_resize(self) -> None:
        self._view.on_change()

    @property
    def front(self) -> Pane:
        """The pane whose keys the footer shows."""
        return self.alone if isinstance(self.alone, Pane) else self.tab

    @property
    def table(self) -> TablePane[Any]:
        """The one that the keys for sorting, filtering and folding act on."""
        return self.tab if isinstance(self.tab, TablePane) else self.parameters

    def sync(self) -> None:
        self._follow_events()
        self._arrange_panes()
        cramped = self.alone is None and self.size.height < TALL_ROWS
        self.header.legend = self.charts.share_legend(self.size.width - 1 if cramped else 0)
        if self.alone is self.inspector:
            self.inspector.fetch()
        upper = [self.header, self.setup, *self.charts.panels, self.findings]
        for panel in filter(self._shows, [*upper, *self._panes, self._tab_bar]):
            panel.sync()

    def _shows(self, panel: Widget) -> bool:
        return all(node.display for node in panel.ancestors_with_self)

    def _follow_events(self) -> None:
        """Turns to the pane that shows what has just happened."""
        view = self._view
        spotlights, failed, asking = self._seen
        self._seen = (view.spotlights, view.state.state == "failed", bool(self._session.question))
        wanted: Pane | None = None
        if view.spotlights != spotlights and view.finding:
            self._turn_charts_to(view.finding)
            wanted = self._pane_for(view.finding)
        elif view.spotlights != spotlights and view.spike:
            wanted = self._pane_for_spike(view.spike)
        if self._seen[1] > failed or self._seen[2] > asking:
            wanted = self.output
        if wanted and self.alone in (None, self.findings):
            had_focus, self.tab = self.screen.focused is self.tab, wanted
            if had_focus:
                self._give_focus(wanted)

    def _turn_charts_to(self, finding: Finding) -> None:
        title = SHOWN_BY.get(finding.rule)
        if isinstance(title, str) and not isinstance(self.alone, ChartPanel):
            is_host = set(finding.subjects) <= {"host", "cpu"}
            title = title.format(memory="host" if is_host else "device")
            if subject := next((s for s in self.charts.subjects if s.title == title), None):
                self.charts.bring_up(subject)

    def _pane_for(self, finding: Finding) -> Pane | None:
        kind = SHOWN_BY.get(finding.rule)
        if isinstance(kind, type):
            return self._tab_of(kind)
        if isinstance(self.tab, Optimizer | Twins | SourcePane | BatchPane):
            return None  # these have something to say of a finding too
        return self.parameters if finding.params else self.source if finding.file else None

    def _pane_for_spike(self, spike: Spike) -> Pane | None:
        pause = self._view.state.pause
        if spike.layer:
            return self._tab_of(LayersPane)
        # A batch can be seen only while the script stands at it.
        return (
            self._tab_of(BatchPane) if spike.rows and pause and pause.step == spike.step else None
        )

    def _tab_of(self, kind: type[Pane]) -> Pane:
        return next(pane for pane in self.tabs if isinstance(pane, kind))

    def _arrange_panes(self) -> None:
        alone = self.alone
        self.charts.alone = alone if isinstance(alone, ChartPanel) else None
        self.charts.capacity = MAX_CHARTS if self.size.width >= WIDE_CELLS else 4
        self.charts.arrange_charts()
        self.charts.display = alone is None or self.charts.alone is not None
        self.findings.display = alone in (None, self.findings)
        self._top.display = self.charts.display or self.findings.display
        self._tab_bar.display = alone in (None, self.tab)
        for pane in self._panes:
            pane.display = pane is (alone or self.tab)
        self.findings.set_class(bool(self._view.listed), "-busy")
        self.findings.set_class(alone is self.findings, "-alone")
        self._arrange_setup()

    def _arrange_setup(self) -> None:
        """It shows in brief at the step at which it is news."""
        setup = self.setup
        setup.is_alone = setup.can_focus = self.alone is setup
        has_room = self.is_attached and not self.alone
        rows = len(setup.news(self.size.width, self.app.size.height)) if has_room else 0
        setup.display = setup.is_alone or rows > 0
        setup.styles.height = rows or "1fr"

    def _give_focus(self, panel: Panel) -> None:
        self._arrange_panes()
        self.screen.set_focus(panel, scroll_visible=False)

    def focus_front(self) -> None:
        self._give_focus(self.alone or self.tab)

    def show_tab(self, pane: Pane, focus: bool = True) -> None:
        self.tab, self.alone = pane, pane if self.alone is self.tab else None
        if focus:
            self.focus_front()
        self._view.on_change()

    def show_tab_titled(self, title: str) -> None:
        if pane := next((pane for pane in self.tabs if title == pane.TITLE), None):
            self.show_tab(pane)
        else:
            self._view.say(f"A recording has no {title} pane.", "muted")

    def toggle_alone(self, panel: Panel | None = None) -> None:
        """Fills the screen with `panel`, or with the one that has the focus; or undoes that."""
        focused = self.screen.focused
        panel = panel or self.alone or (focused if isinstance(focused, Panel) else self.tab)
        self.alone = None if panel is self.alone else panel
        stays = self.alone or isinstance(panel, ChartPanel)
        self._give_focus(panel if stays else self.tab)
        self._view.on_change()

    def inspect(self, param: ParamRow, rank: int) -> None:
        self.inspector.open(param, rank)
        self.toggle_alone(self.inspector)

    def back(self) -> None:
        """Undoes one thing: a full screen, the history cursor, the filter, the zoom."""
        if self.alone:
            self.toggle_alone()
        elif self._view.cursor is not None:
            self._view.go_to(None)
        elif self.table.pattern:
            self.table.filter_by("")
        else:
            self._view.reset_zoom()
            self.focus_front()

    def with_table(self, action: Callable[[TablePane[Any]], None]) -> None:
        self.show_tab(self.table)
        action(self.table)

    def turn_charts(self, direction: int) -> None:
        if self.alone and not isinstance(self.alone, ChartPanel):
            self.toggle_alone()
        self.charts.turn(direction)
        self._view.on_change()

    def toggle_look(self, look: Literal["log", "smooth"]) -> None:
        """Of the chart that has the focus, or else of all on the page."""
        charts = [panel for panel in self.charts.panels if panel.subject]
        focused = [panel.subject for panel in charts if panel is self.screen.focused]
        if self.twins is self.screen.focused and self.twins.subject:
            focused = [self.twins.subject]
        subjects = focused or [panel.subject for panel in charts]
        self.charts.looks.toggle(look, list(filter(None, subjects)))

    def _tab_items(self, width: int) -> tuple[list[Item], list[Item]]:
        page, pages = self.charts.pages
        texts = (f" charts {page}/{pages} ", " charts ") if pages > 1 and not self.alone else ()
        hints: list[Line] = [[(" c", "key"), (text, "muted")] for text in texts]
        paging: list[Item] = [(hint, partial(self.turn_charts, 1)) for hint in hints]
        return tab_bar(self.tabs, self.tab, self.show_tab, paging, width)
