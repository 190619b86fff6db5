"""The findings, the selected one with all its evidence, and what could not be checked."""

from collections.abc import Hashable
from functools import lru_cache

from textual import events
from textual.binding import Binding

from engine.records.run import Finding

from ..spans import Line, spread, styled, tail, width_of, wrap
from ..view import View, mark
from ..widgets.panel import framed
from ..widgets.scroller import Scroller

BRIEF_ROWS = 3  # of the message of a finding that is not selected
MAX_DESCRIBED = 30  # any more get their heading alone
INDENT = "  "


@lru_cache(maxsize=1024)
def _wrapped(text: str, width: int, role: str = "") -> list[Line]:
    return wrap(text, width, role, INDENT)


def _item(sign: str, text: str, width: int, role: str = "") -> list[Line]:
    first, *rest = _wrapped(text, width, role)
    return [[(sign + " ", "muted"), (first[0][0].removeprefix(INDENT), role)], *rest]


class Findings(Scroller):
    BINDINGS = [Binding("enter", "move(0)", priority=True)]

    def __init__(self, view: View) -> None:
        super().__init__()
        self._view = view
        self._owners: list[Finding | None] = []  # of each line
        self._spotlights = 0
        self._width = 0
        self._laid_out_from: Hashable = None
        self._findings: list[Finding] = []
        self._body: list[Line] = []

    def inputs(self) -> Hashable:
        return self._view.frame, self._view.spotlights

    def draw(self, width: int, height: int) -> list[Line]:
        view, unchecked = self._view, self._view.history.unchecked()
        source = view.finding and view.finding.file and view.history.source(view.finding.file)
        wanted = (view.spotlights, width, tuple(unchecked), view.without_findings, bool(source))
        moved = self._spotlights != view.spotlights or not self._laid_out_from
        if wanted != self._laid_out_from or view.findings != self._findings:
            self._laid_out_from, self._findings = wanted, view.findings
            self._lay_out(unchecked, width - 4)
        if (moved or width != self._width) and view.finding:
            self._spotlights = view.spotlights
            start = self._owners.index(view.finding)
            if not self.top <= start <= self.top + height - 2 - self._owners.count(view.finding):
                self.top = start
        self._width = width
        body = [[(" ", ""), *line] for line in self.window(self._body, height - 2)]
        note: Line = [(f"{len(unchecked)} unchecked", "muted")] if unchecked else []
        hint: Line = [(" ", ""), (" e", "key"), (" read in full ", "muted")]
        return framed(
            body,
            width,
            height,
            [("findings", "bold")],
            note=note,
            bottom=hint if self.thumb and width < self.app.size.width else None,
            focused=self.has_focus,
            thumb=self.thumb,
        )

    def _lay_out(self, unchecked: list[str], width: int) -> None:
        view = self._view
        self._body, self._owners = [], []

        def add(lines: list[Line], owner: Finding | None = None) -> None:
            self._body += lines
            self._owners += [owner] * len(lines)

        for index, finding in enumerate(view.findings):
            selected = finding is view.finding
            add(self._heading(finding, width, selected), finding)
            if selected:
                add(self._in_full(finding, width), finding)
            elif index < MAX_DESCRIBED:
                add(self._in_brief(finding, width), finding)
        if not view.findings:
            add([[(view.without_findings, "muted")], []])
        if unchecked:
            add([[("Not checked", "bold")]])
            for text in unchecked:
                add(_item("?", text, width, "muted"))
        while self._body and not self._body[-1]:
            del self._body[-1], self._owners[-1]

    def _heading(self, finding: Finding, width: int, selected: bool) -> list[Line]:
        sign, role = mark(finding)
        rule: Line = [(f"{sign} {finding.rule}", role)]
        step: Line = [(f" step {finding.step}", "")]
        repeats: Line = [(f" ×{finding.count:,}", "muted")] if finding.count > 1 else []
        fits = width_of(rule + step + repeats) <= width
        line = spread(rule, step + repeats if fits else step, width)
        return [styled(line, "selected") if selected else line]

    def _in_brief(self, finding: Finding, width: int) -> list[Line]:
        lines = _wrapped(finding.message, width)
        if len(lines) > BRIEF_ROWS:
            lines = [*lines[: BRIEF_ROWS - 1], [*lines[BRIEF_ROWS - 1], ("…", "")]]
        return [*lines, *self._place(finding, width), []]

    def _place(self, finding: Finding, width: int) -> list[Line]:
        if finding.file is None:
            return []
        where = self._view.where(finding.file, finding.line)
        return [[(INDENT + tail(where, width - len(INDENT)), "accent")]]

    def _in_full(self, finding: Finding, width: int) -> list[Line]:
        lines = [*_wrapped(finding.message, width), *self._place(finding, width)]
        source = self._view.history.source(finding.file or "")
        if source and finding.line:
            for code in source.split("\n")[finding.line - 1 : finding.line]:
                lines += _wrapped(code.strip(), width, "italic")
        ranks = ", ".join(map(str, finding.ranks))
        told = " ".join([finding.message, *finding.evidence])
        facts = {
            f"{finding.severity}, seen {finding.count:,} times": finding.count > 1,
            f"rank{'s' * (len(finding.ranks) > 1)} {ranks}": bool(ranks),
            f"in {finding.test}": bool(finding.test),
            f"phase {finding.phase}": (finding.phase or "") not in told,
            f"op {finding.op}": (finding.op or "") not in told,
            f"origin {finding.certainty}": (finding.certainty or "") not in told,
        }
        if known := [text for text, holds in facts.items() if holds]:
            lines += _wrapped(" · ".join(known), width, "muted")
        for evidence in finding.evidence:
            lines += _item("•", evidence, width)
        if any(subject not in told for subject in finding.subjects):
            lines += _item("•", "concerns " + ", ".join(finding.subjects), width, "muted")
        if finding.remedy:
            lines += _item("→", finding.remedy, width, "good")
        return [*lines, []]

    def action_move(self, by: int) -> None:
        """Scrolls through the selected finding first, then selects its neighbour."""
        view = self._view
        index = view.findings.index(view.finding) if view.finding else -1
        edge = self.top + self.room if by > 0 else self.top - 1
        unread = 0 <= edge < len(self._owners) and self._owners[edge] is view.finding
        if view.findings and (by == 0 or index < 0):
            view.select(view.findings[max(index, 0)])
        elif abs(by) == 1 and not unread and 0 <= index + by < len(view.findings):
            view.select(view.findings[index + by])
        else:
            self.scroll_lines(by)

    def on_click(self, event: events.Click) -> None:
        index = self.top + event.y - 1
        inside = 0 < event.y <= self.room and index < len(self._owners)
        if inside and (finding := self._owners[index]):
            self._view.select(finding)
