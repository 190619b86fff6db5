"""The themes, and the style that each gives to a role."""

import os
from dataclasses import dataclass
from functools import cache, lru_cache

from rich.style import Style
from textual.theme import Theme

DARK = "tui-dark"
LIGHT = "tui-light"
PLAIN = "ansi-dark"  # Textual's theme of the terminal's own colours, used under NO_COLOR
SERIES_COLOURS = 6
MAX_STYLES = 4096  # each cell of a picture may have its own


@dataclass(frozen=True)
class Palette:
    background: str
    panel: str
    text: str
    muted: str
    faint: str
    accent: str
    good: str
    warning: str
    error: str
    selection: str
    error_row: str
    warning_row: str
    series: tuple[str, ...]  # no red, which is kept for errors


PALETTES = {
    DARK: Palette(
        background="#14161b",
        panel="#232730",
        text="#d9dde5",
        muted="#8d96a7",
        faint="#4a5262",
        accent="#6cb6ff",
        good="#7fd18b",
        warning="#f0c05a",
        error="#ff7b7b",
        selection="#2b3a55",
        error_row="#431f24",
        warning_row="#39301a",
        series=("#6cb6ff", "#f5a65b", "#6fd6b5", "#c9a0ff", "#e3dc74", "#f59fd0"),
    ),
    LIGHT: Palette(
        background="#fcfcfa",
        panel="#e9ebef",
        text="#22262e",
        muted="#5c6575",
        faint="#aab1bd",
        accent="#0b62c4",
        good="#1a7f37",
        warning="#8f6200",
        error="#c4232d",
        selection="#d3e3fa",
        error_row="#fde0e0",
        warning_row="#fbf0cd",
        series=("#0b62c4", "#c25e00", "#0a8068", "#7d45cf", "#77730a", "#b8357f"),
    ),
}

_WITHOUT_COLOUR = {
    "faint": "dim",
    "error": "bold",
    "selected": "reverse",
    "badge": "reverse bold",
    "error-row": "bold",
    "key": "bold",
}


def themes() -> list[Theme]:
    return [
        Theme(
            name=name,
            dark=name == DARK,
            primary=palette.accent,
            accent=palette.accent,
            foreground=palette.text,
            background=palette.background,
            surface=palette.panel,
            panel=palette.panel,
            success=palette.good,
            warning=palette.warning,
            error=palette.error,
        )
        for name, palette in PALETTES.items()
    ]


def for_terminal() -> str:
    """Light if the terminal says that its background is white."""
    return LIGHT if os.environ.get("COLORFGBG", "").endswith((";7", ";15")) else DARK


def series_role(index: int) -> str:
    return f"series-{index % SERIES_COLOURS}"


@cache
def _roles(theme: str) -> dict[str, str]:
    attributes = {name: name for name in ("bold", "italic", "underline")}
    palette = PALETTES.get(theme)
    if palette is None:
        return attributes | _WITHOUT_COLOUR
    inks = ("muted", "faint", "accent", "good", "warning", "error")
    return {
        **attributes,
        **{name: getattr(palette, name) for name in inks},
        **{series_role(index): colour for index, colour in enumerate(palette.series)},
        "base": f"{palette.text} on {palette.background}",
        "bar": f"on {palette.panel}",
        "selected": f"on {palette.selection}",
        "error-row": f"on {palette.error_row}",
        "warning-row": f"on {palette.warning_row}",
        "badge": "reverse bold",
        "key": f"bold {palette.accent}",
    }


@lru_cache(MAX_STYLES)
def style_of(theme: str, roles: str) -> Style:
    """A picture's cell has colours for roles, as in "#102030 on#405060"."""
    if roles.startswith("#"):
        return Style.parse(roles.replace("on#", "on #"))
    known = _roles(theme)
    parts = [Style.parse(known[role]) for role in ("base", *roles.split()) if role in known]
    return Style.combine(parts) if parts else Style()
