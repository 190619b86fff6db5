"""Puts the panes on the screen, and decides which of them show."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.widget import Widget

from engine.history import ParamRow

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
from .panes.source import SourcePane
from .panes.time import TimePane
from .panes.twins import Twins
from .session import Session
from .spans import Line, tail, width_of
from .widgets.bar import Bar, Item
from .widgets.panel import Panel

WIDE_CELLS = 150  # from here on there is room for six charts
TALL_ROWS = 32  # and from here on, for a legend in each
NOTE_CELLS = 18  # a note beside the tabs is cut to this before their titles are
TAB_STYLES = ((True, 99), (False, 99), (False, 3))  # with a number or not, and how many letters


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
        yield from (self.header, self._top, self._tab_bar, *self._panes)

    def on_resize(self) -> None:
        self._view.on_change()

    @property
    def front(self) -> Pane:
        """The pane whose keys the footer shows."""
        return self.alone if isinstance(self.alone, Pane) else self.tab

    def sync(self) -> None:
        self._follow_events()
        self._arrange_panes()
        cramped = self.alone is None and self.size.height < TALL_ROWS
        self.header.legend = self.charts.share_legend(self.size.width - 1 if cramped else 0)
        if self.alone is self.inspector:
            self.inspector.fetch()
        panels = [self.header, *self.charts.panels, self.findings, *self._panes, self._tab_bar]
        for panel in filter(self._shows, panels):
            panel.sync()

    def _shows(self, panel: Widget) -> bool:
        return all(node.display for node in panel.ancestors_with_self)

    def _follow_events(self) -> None:
        """Turns to the pane that shows what has just happened."""
        view, finding = self._view, self._view.finding
        spotlights, failed, asking = self._seen
        self._seen = (view.spotlights, view.state.state == "failed", bool(self._session.question))
        wanted: Pane | None = None
        if view.spotlights != spotlights and finding:
            if self.tab is self.parameters and not finding.params:
                twins = finding.rule == "twin-mismatch"
                wanted = self.twins if twins else self.source if finding.file else None
            elif self.tab in (self.output, self.python) or self.tab.TITLE == "Memory":
                wanted = self.parameters if finding.params else self.source
        if self._seen[1] > failed or self._seen[2] > asking:
            wanted = self.output
        if wanted and self.alone is None:
            had_focus, self.tab = self.screen.focused is self.tab, wanted
            if had_focus:
                self._give_focus(wanted)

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
        self.findings.set_class(bool(self._view.findings), "-busy")
        self.findings.set_class(alone is self.findings, "-alone")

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

    def show_tab_number(self, number: int) -> None:
        if number <= len(self.tabs):
            self.show_tab(self.tabs[number - 1])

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
        elif self.parameters.pattern:
            self.parameters.filter_by("")
        else:
            self._view.reset_zoom()
            self.focus_front()

    def with_parameters(self, action: Callable[[Parameters], None]) -> None:
        self.show_tab(self.parameters)
        action(self.parameters)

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
        more: Line = [(" c", "key"), (f" charts {page}/{pages} ", "muted")]
        paging: list[Item] = [(more, partial(self.turn_charts, 1))] * (pages > 1 and not self.alone)
        note = self.tab.note
        for numbered, letters in TAB_STYLES:
            left = [self._tab_item(pane, numbered, letters) for pane in self.tabs]
            room = width - sum(width_of(line) for line, _ in left)
            if room >= (len(note) + 1 + width_of(more) if numbered else min(len(note), NOTE_CELLS)):
                break
        noted: Line = [(tail(note, room - 1) + " ", "accent")] if note else []
        return left, [(noted, None), *(paging if width_of(noted + more) <= room else [])]

    def _tab_item(self, pane: Pane, numbered: bool, letters: int) -> Item:
        number = [(f" {(self.tabs.index(pane) + 1) % 10}", "muted")] if numbered else []
        if pane is self.tab:
            role = "accent badge" if pane.has_focus else "accent bold underline"
            line = [(text, role) for text, _ in (*number, (f" {pane.TITLE} ", ""))]
        else:
            line = [*number, (f" {pane.TITLE[:letters]} ", "")]
        return line, partial(self.show_tab, pane)
