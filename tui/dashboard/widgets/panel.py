"""A widget that draws its own lines, and repaints only those that changed."""

from collections.abc import Hashable

from rich.segment import Segment
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from ..spans import Line, fit, spread, width_of
from ..theme import style_of


class Panel(Widget):
    ALLOW_SELECT = False

    def __init__(self, *, id: str | None = None, classes: str | None = None) -> None:
        super().__init__(id=id, classes=classes)
        self.auto_links = False
        self.lines: list[Line] = []
        self._strips: list[Strip] = []
        self._drawn_from: Hashable = None
        self._drawn_as: Hashable = None

    def inputs(self) -> Hashable:
        """Whatever `draw` reads from outside the widget. It is drawn again when this changes."""
        return None

    def draw(self, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def sync(self) -> None:
        if (self.inputs(), self.size, self.app.theme, self.has_focus) != self._drawn_from:
            self.redraw()

    def redraw(self) -> None:
        width, height = size = self.size
        theme = self.app.theme
        self._drawn_from = (self.inputs(), size, theme, self.has_focus)
        if not width or not height:
            return
        lines = self.draw(width, height)[:height]
        lines += [[] for _ in range(height - len(lines))]
        whole = self._drawn_as != (size, theme)
        if whole:
            self._drawn_as = (size, theme)
            self._strips = [Strip.blank(width)] * height
        changed = [y for y, line in enumerate(lines) if whole or line != self.lines[y]]
        for y in changed:
            spans = fit(lines[y], width)
            segments = [Segment(text, style_of(theme, role)) for text, role in spans if text]
            self._strips[y] = Strip(segments, width).simplify()
        self.lines = lines
        if changed:
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def render_line(self, y: int) -> Strip:
        if self._drawn_as == (self.size, self.app.theme) and y < len(self._strips):
            return self._strips[y]
        return Strip.blank(self.size.width, style_of(self.app.theme, ""))

    def on_resize(self) -> None:
        self.sync()

    def on_show(self) -> None:
        self.sync()

    def watch_has_focus(self, _has_focus: bool) -> None:
        self.sync()  # and no restyling, which is slow and which no rule of ours needs


def framed(
    body: list[Line],
    width: int,
    height: int,
    title: Line,
    *,
    note: Line | None = None,
    bottom: Line | None = None,
    focused: bool = False,
    thumb: range = range(0),
) -> list[Line]:
    """A box, which is heavy while it has the focus. `bottom` is laid over its lower edge."""
    corners, across, down = ("┏┓┗┛", "━", "┃") if focused else ("╭╮╰╯", "─", "│")
    role = "accent" if focused else "faint"
    inner = width - 2
    heading = [(" ", ""), *title, (" ", "")]
    aside = [(" ", ""), *note, (" ", "")] if note else []
    if width_of(heading) + width_of(aside) > inner:
        aside = []
    lower = [(text, own) if own else (across * len(text), role) for text, own in bottom or []]
    edge = (across, role)
    lines = [[(corners[0], role), *spread(heading, aside, inner, edge), (corners[1], role)]]
    for y in range(height - 2):
        side = ("█", "muted") if y in thumb else (down, role)
        lines.append([(down, role), *fit(body[y] if y < len(body) else [], inner), side])
    return [*lines, [(corners[2], role), *spread(lower, [], inner, edge), (corners[3], role)]]
