"""The line of the pause, of a finding, or of the frame that the prompt has moved to."""

from collections.abc import Hashable
from functools import lru_cache, partial

from rich.syntax import Syntax

from engine.records.base import Place

from ..spans import Line, Span, chopped, fit, styled
from ..view import View, mark
from .pane import Pane, Row

TOKEN_ROLES = {  # by the start of a Pygments token type, which is a tuple of names
    ("Comment",): "muted",
    ("Keyword",): "series-3",
    ("Operator", "Word"): "series-3",
    ("Literal", "String"): "good",
    ("Literal", "Number"): "series-1",
}
GUTTER = 8
HERE: Span = ("▶", "key")


@lru_cache(maxsize=4)
def highlighted(source: str) -> list[Line]:
    lexer = Syntax(source, "python", tab_size=4).lexer
    assert lexer
    lines: list[Line] = [[]]
    for kind, text in lexer.get_tokens(source):
        role = TOKEN_ROLES.get(kind[:2]) or TOKEN_ROLES.get(kind[:1], "")
        first, *rest = text.split("\n")
        lines[-1].append((first, role))
        lines += [[(part, role)] for part in rest]
    return lines[:-1]  # the lexer ends the text with a newline


class SourcePane(Pane):
    TITLE = "Source"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._place: Place | None = None
        self._centred: Hashable = None

    def inputs(self) -> Hashable:
        return self.view.frame, self.view.spotlights, self.view.moved_to is None

    def _here(self) -> Place | None:
        moved_to, pause = self.view.moved_to, self.view.state.pause
        return moved_to.place if moved_to else pause.place if pause else None

    def _target(self) -> Place | None:
        finding = self.view.finding
        here = self._here()
        if finding and finding.file and (self.view.finding_is_news or not (here or self._place)):
            return Place(file=finding.file, line=finding.line or 1)
        return here or self._place

    def draw(self, width: int, height: int) -> list[Line]:
        view = self.view
        self._place = place = self._target()
        self.note = view.where(place.file, place.line) if place else ""
        if place is None:
            return self.empty("The line of a pause or of a finding shows here.", width)
        source = view.history.source(place.file)
        if (moved_to := view.moved_to) and moved_to.place == place:
            source = moved_to.source or None
        if source is None:
            return self.empty(
                f"The text of {view.where(place.file, None)} was not recorded.", width
            )
        if self._centred != (place, view.spotlights, height):
            self._centred, self.top = (place, view.spotlights, height), place.line - 1 - height // 2
        signs = {
            finding.line: (mark(finding), f"{finding.severity}-row")
            for finding in reversed(view.findings)
            if finding.file == place.file
        }
        here = self._here()
        lines = highlighted(source)

        def row(number: int, code: Line, continued: bool = False) -> Line:
            sign, background = signs.get(number, ((" ", ""), ""))
            stands = here == Place(file=place.file, line=number)
            gutter = [sign, HERE if stands else (" ", ""), (f"{number:>4}  ", "muted")]
            line = fit([*([(" " * GUTTER, "")] if continued else gutter), *code], width - 2)
            return styled(line, background or "selected" * stands)

        rows: list[Row] = [partial(row, number, code) for number, code in enumerate(lines, 1)]
        for code in lines[place.line - 1 : place.line]:  # the line that matters is shown whole
            pieces = enumerate(chopped(code, max(width - 2 - GUTTER, 2)))
            rows[place.line - 1 : place.line] = [row(place.line, p, i > 0) for i, p in pieces]
        return self.sheet(rows, width, height)
