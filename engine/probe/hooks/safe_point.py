"""How a hook lets the script pause or end, without knowing who decides that."""

from collections.abc import Callable

from ..training.clock import Point
from ..training.state import LoopState

SafePoint = Callable[[Point], None]  # it may block for a long time, or raise SystemExit


def enter_step(state: LoopState, safe_point: SafePoint, begins_step: bool) -> None:
    """On entry to each backward and optimizer step."""
    state.note_test()
    if begins_step or not state.clock.started:
        safe_point("next-step")
        state.begin_step()
