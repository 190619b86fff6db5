"""The dashboard. Importing this package is cheap: Textual loads when `show` is called."""

from __future__ import annotations

import gc
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.history import History
    from engine.runner.controls import Controls

    from .session import Restarter

# How long the runner's thread may keep a key waiting, each time that we give up the GIL.
SWITCH_INTERVAL_S = 0.0005


def show(
    history: History,
    controls: Controls | None = None,
    *,
    restarter: Restarter | None = None,
    overlay: History | None = None,
    labels: tuple[str, str] = ("A", "B"),
    at_step: int | None = None,
    notice: str = "",
    closing: Callable[[], bool] | None = None,
) -> bool:
    """Runs until the user quits or detaches, `closing` is true or the terminal is lost.

    Returns whether the user has detached. Only a quit stops the script. An exception in the
    dashboard is raised here, once the terminal is restored. `overlay` is a second run to draw over
    the first, and `labels` name the two.
    """
    gc.disable()  # imports make no garbage, and looking for it would delay the first paint
    try:
        from .app import Dashboard
        from .session import Session
        from .view import View
    finally:
        gc.freeze()  # nor need later collections, which hold up keys, walk the modules again
        gc.enable()

    view = View(history, overlay, labels, notice)
    view.cursor = at_step
    # Textual's handlers for these outlast it, and then raise at a `bg` or a hang-up.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTSTP, signal.SIGCONT)}
    session = Session(view, controls, restarter)
    app = Dashboard(session, closing)
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    try:
        app.run()
    finally:
        sys.setswitchinterval(interval_s)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if app.failure:
        raise app.failure
    if app.return_code:
        raise RuntimeError("the dashboard could not read from the terminal")
    return session.detached
