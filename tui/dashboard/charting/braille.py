"""The only module that touches plotext.

plotext aborts the process on a NaN, and exhausts memory on a point far outside its limits. So it
never sees data: it gets whole dots, checked to lie on the canvas. It keeps one global figure, so
call it from one thread.
"""

import ctypes
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

DOTS_ACROSS = 2  # in one braille cell
DOTS_DOWN = 4
CACHED_LINES = 128  # a few frames of every chart, so that moving the cursor draws nothing anew

Dot = tuple[int, int]  # from the left, and from the bottom
Stroke = tuple[Dot, ...]


@cache
def _figure() -> Any:
    import plotext  # not before there is a line to draw: it would delay the first paint

    plotext.terminal.limit(False, False)
    with suppress(ImportError, AttributeError, OSError):  # private, and only a matter of speed
        _hold_the_gil()
    return plotext.figure


def _hold_the_gil() -> None:
    """A line takes thousands of tiny C calls. Were each to let go of the GIL, each would wait a
    whole time slice to get it back while the runner's thread is busy."""
    from plotext._kernel.tools import clink, kernel_file_path

    library = ctypes.PyDLL(kernel_file_path)
    for name, releasing in list(vars(clink).items()):
        if (holding := getattr(library, name, None)) is not None:
            holding.argtypes, holding.restype = releasing.argtypes, releasing.restype
            setattr(clink, name, holding)


@lru_cache(maxsize=CACHED_LINES)
def rasterize(strokes: tuple[Stroke, ...], width: int, height: int) -> tuple[str, ...]:
    """`height` rows of `width` cells, top first. The dots of each stroke are joined up."""
    across, down = width * DOTS_ACROSS, height * DOTS_DOWN
    dots = [dot for stroke in strokes for dot in stroke]
    if not all(0 <= x < across and 0 <= y < down for x, y in dots):  # false for NaN too
        raise ValueError("a dot lies outside the canvas")
    if not dots:
        return (" " * width,) * height
    figure = _figure()
    figure.clear()
    figure.plot_size(width, height)
    figure.axes(False)
    for axis in ("x", "y"):
        ruler = figure.ruler(axis)
        ruler.lim(0, 1)
        ruler.frequency(0)
        ruler.alignment(lim="edge")
    signal = figure.signal(
        [(x + 0.5) / across for x, _ in dots], [(y + 0.5) / down for _, y in dots], marker="braille"
    )
    signal.lines(True)
    start = 0
    for stroke in strokes:
        signal.line(start, False)
        start += len(stroke)
    figure.draw(signal)
    rows = figure.build().string(colorless=True).split("\n")
    return tuple(row.ljust(width) for row in rows[:height])
