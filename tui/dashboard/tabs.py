"""The tabs: the key and the short title of each, and how they fit in one row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from .panes.pane import Pane
from .spans import Line, tail, width_of
from .widgets.bar import Item


class Tab(NamedTuple):
    key: str
    short: str


# By title. A key is the same whether or not the tabs before it are there. 0 resets the zoom.
TABS = {
    "Parameters": Tab("1", "Params"),
    "Optimizer": Tab("2", "Opt"),
    "Twins": Tab("3", "Twins"),
    "Memory": Tab("4", "Mem"),
    "Source": Tab("5", "Src"),
    "Output": Tab("6", "Out"),
    "Python": Tab("7", "Py"),
    "Layers": Tab("8", "Layers"),
    "Batch": Tab("9", "Batch"),
    "Time": Tab("T", "Time"),
}


class Style(NamedTuple):
    keyed: bool
    short: bool
    gap: str


STYLES = (  # the first that fits is used
    Style(keyed=True, short=False, gap=" "),
    Style(keyed=True, short=False, gap=""),
    Style(keyed=True, short=True, gap=""),
    Style(keyed=False, short=True, gap=""),
)


def tab_bar(
    panes: Sequence[Pane],
    front: Pane,
    show: Callable[[Pane], None],
    asides: Sequence[Item],
    width: int,
) -> tuple[list[Item], list[Item]]:
    """The tabs; then the front pane's note, and the first of `asides` for which there is room."""
    wanted = len(front.note) + 2 if front.note else 0
    for style in STYLES:
        left: list[Item] = [(_title(p, p is front, style), partial(show, p)) for p in panes]
        room = width - sum(width_of(line) for line, _ in left)
        if room >= wanted + (width_of(asides[0][0]) if asides and not style.short else 0):
            break
    note: Line = [(tail(front.note, room - 2) + " ", "accent")] if front.note else []
    fitting = [aside for aside in asides if width_of(note + aside[0]) <= room]
    return left, [(note, None), *fitting[:1]]


def _title(pane: Pane, is_front: bool, style: Style) -> Line:
    tab = TABS[pane.TITLE]
    key, title = f"{tab.key} " * style.keyed, tab.short if style.short else pane.TITLE
    if not is_front:
        return [(" " + key, "muted"), (title + style.gap, "")]
    role = "accent badge" if pane.has_focus else "accent bold underline"
    if style.gap:
        return [(f" {key}{title} ", role)]
    return [(" ", ""), (key + title, role)]
