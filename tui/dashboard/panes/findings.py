"""Findings, suspicions and spikes, the selected one in full; and what could not be checked."""

from collections.abc import Hashable
from functools import lru_cache

from textual import events
from textual.binding import Binding

from engine.records.run import Finding
from engine.records.spikes import Spike

from ... import wording
from ..spans import Line, Span, spread, styled, tail, width_of, wrap
from ..view import Listed, View, mark
from ..widgets.panel import framed
from ..widgets.scroller import Scroller

BRIEF_ROWS = 3  # of the message of a finding that is not selected
MAX_DESCRIBED = 30  # any more get their heading alone
INDENT = "  "
SPIKE: Span = ("▲ spike", "accent bold")
SUSPICION: Span = ("◌", "warning")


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
        self._owners: list[Listed | None] = []  # of each line
        self._spotlights = 0
        self._width = 0
        self._laid_out_from: Hashable = None
        self._listed: list[Listed] = []
        self._body: list[Line] = []

    def inputs(self) -> Hashable:
        return self._view.stamp, self._view.spotlights

    def draw(self, width: int, height: int) -> list[Line]:
        view, unchecked = self._view, self._view.history.unchecked()
        source = view.finding and view.finding.file and view.history.source(view.finding.file)
        notes = (tuple(unchecked), view.without_findings, tuple(map(id, view.setups)))
        wanted = (view.spotlights, width, notes, bool(source))
        moved = self._spotlights != view.spotlights or not self._laid_out_from
        if wanted != self._laid_out_from or view.listed != self._listed:
            self._laid_out_from, self._listed = wanted, view.listed
            self._lay_out(unchecked, width - 4)
        if (moved or width != self._width) and (selected := view.selected):
            self._spotlights = view.spotlights
            start = self._owners.index(selected)
            if not self.top <= start <= self.top + height - 2 - self._owners.count(selected):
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

        def add(lines: list[Line], owner: Listed | None = None) -> None:
            self._body += lines
            self._owners += [owner] * len(lines)

        if not view.findings:
            add([*wrap(view.without_findings, width, "muted"), []])
        for index, item in enumerate(self._listed):
            selected = item is view.selected
            heading = self._heading(item, width)
            add([styled(heading, "selected") if selected else heading], item)
            if selected or index < MAX_DESCRIBED:
                add([*self._description(item, width, selected), []], item)
        if unchecked:
            add([[("Not checked", "bold")]])
            for text in unchecked:
                add(_item("?", text, width, "muted"))
            add([[]])
        if setup := max(view.setups, key=lambda s: (s.trainable > 0, s.step), default=None):
            add([spread([(setup.model or "tensors", "bold")], [(" S", "key")], width)])
            for text in filter(
                None, (wording.trainable_share(setup), wording.ignored_labels(setup))
            ):
                add(_wrapped(text, width, "muted"))
        while self._body and not self._body[-1]:
            del self._body[-1], self._owners[-1]

    def _heading(self, item: Listed, width: int) -> Line:
        step = f" step {item.step}"
        if isinstance(item, Spike):
            return spread([SPIKE], [(step, "")], width)
        sign, role = SUSPICION if item in self._view.suspicions else mark(item)
        rule: Line = [(f"{sign} {item.rule}", role)]
        repeats = f" ×{item.count:,}" * (item.count > 1)
        asides: list[Line] = [
            [(step, ""), (repeats, "muted")],
            [(step, "")],
            [(f" {item.step}", "")],
        ]
        return spread(rule, next((a for a in asides if width_of(rule + a) <= width), []), width)

    def _description(self, item: Listed, width: int, selected: bool) -> list[Line]:
        if isinstance(item, Spike):
            return self._spike(item, width, selected)
        lines = self._in_full(item, width) if selected else self._in_brief(item, width)
        if item in self._view.suspicions:
            text = "Only suspected so far." + " It is a finding if it holds to the end." * selected
            return [*_wrapped(text, width, "muted"), *lines]
        return lines

    def _spike(self, spike: Spike, width: int, selected: bool) -> list[Line]:
        size, rows = wording.spike_size(spike), wording.spike_rows(spike)
        if not selected:
            return _wrapped(rows or size, width)
        texts = [size, rows, wording.spike_layer(spike)]
        lines = [line for text in texts if text for line in _item("•", text, width)]
        tracks = {t.track: t.name for t in self._view.history.tracks(spike.rank)}
        where = [
            f"{wording.indices('row', spike.rows)} of the batch" if spike.samples else "",
            tracks.get(spike.track, "") if spike.track is not None and len(tracks) > 1 else "",
            f"rank {spike.rank}" * (len(self._view.ranks) > 1),
        ]
        return lines + (
            _wrapped(" · ".join(filter(None, where)), width, "muted") if any(where) else []
        )

    def _in_brief(self, finding: Finding, width: int) -> list[Line]:
        lines = _wrapped(finding.message, width)
        if len(lines) > BRIEF_ROWS:
            lines = [*lines[: BRIEF_ROWS - 1], [*lines[BRIEF_ROWS - 1], ("…", "")]]
        return [*lines, *self._place(finding, width)]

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
            f"in {finding.script}": bool(finding.script),
            f"in {finding.test}": bool(finding.test),
            f"phase {finding.phase}": (finding.phase or "") not in told,
            f"op {finding.op}": (finding.op or "") not in told,
            f"origin {finding.certainty}": (finding.certainty or "") not in told,
        }
        if known := [text for text, holds in facts.items() if holds]:
            lines += _wrapped(" · ".join(known), width, "muted")
        for evidence in filter(None, [wording.samples_line(finding), *finding.evidence]):
            lines += _item("•", evidence, width)
        if any(subject not in told for subject in finding.subjects):
            lines += _item("•", "concerns " + ", ".join(finding.subjects), width, "muted")
        if finding.remedy:
            lines += _item("→", finding.remedy, width, "good")
        return lines

    def action_move(self, by: int) -> None:
        """Scrolls through the selected item first, then selects its neighbour."""
        view, listed, selected = self._view, self._view.listed, self._view.selected
        index = listed.index(selected) if selected else -1
        edge = self.top + self.room if by > 0 else self.top - 1
        unread = 0 <= edge < len(self._owners) and self._owners[edge] is selected
        if listed and (by == 0 or index < 0):
            view.select(listed[max(index, 0)])
        elif abs(by) == 1 and not unread and 0 <= index + by < len(listed):
            view.select(listed[index + by])
        else:
            self.scroll_lines(by)

    def on_click(self, event: events.Click) -> None:
        index = self.top + event.y - 1
        inside = 0 < event.y <= self.room and index < len(self._owners)
        if inside and (item := self._owners[index]):
            self._view.select(item)
