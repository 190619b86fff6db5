"""Shows each event to the checks that have a hook for it, and switches off one that fails."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ...records.commands import Settings
from ..compat import features
from .check import HOOKS, RARE_HOOKS, Check
from .context import Attention, Context
from .guard import Guard, describe_failure
from .state import LoopState

Listener = tuple[type[Check], Callable[..., None]]
_FIRST_HOOKS = ("batch_loaded", "forward_began", "loss_computed")  # of an iteration of the loop
_WAKING_HOOKS = {*_FIRST_HOOKS, "backward_began", "gradient_call_measured"}


class Dispatcher:
    def __init__(self, state: LoopState, settings: Settings, guard: Guard) -> None:
        self._state, self._settings, self._guard = state, settings, guard
        self._checks: dict[type[Check], Check | None] = {}  # None while it is being built
        # A change makes a new list, since it may come while the old one is being gone through.
        self._listeners: dict[str, list[Listener]] = {hook: [] for hook in HOOKS}
        self._resting: dict[type[Check], int] = {}  # each with the last step that it misses
        self._ignored: dict[type[Check], Collection[str]] = {}
        self._earliest_waking: float = math.inf

    def start(self, kinds: Sequence[type[Check]], *given: Any) -> None:
        """Each is built with its context and with `given`."""
        for kind in kinds:
            if lacking := [path for path, need in features.MISSING.items() if need in kind.needs]:
                text = f"{kind.name}: {features.lack(lacking[0])}"
                self._state.outbox.unchecked(f"needs {kind.name}", text)
                continue
            self._checks[kind] = None
            run = functools.partial(self._run, kind)
            attention = Attention(
                *(
                    functools.partial(call, kind)
                    for call in (self._tell, self._rest, self._wake, self._ignore)
                )
            )
            context = Context(self._state, self._settings, run, self._guard.suspended, attention)
            if check := run(kind, context, *given):
                self._checks[kind] = check
                self._index(kind)

    def notify(self, hook: str, *args: Any) -> None:
        if hook in _WAKING_HOOKS and self._state.clock.step >= self._earliest_waking:
            self._wake_those_due(hook)
        for kind, listener in self._listeners[hook]:
            try:
                listener(*args)
            except Exception as error:
                self._failed(kind, error)

    def close(self) -> None:
        self.notify("close")
        self._checks.clear()
        self._listeners = {hook: [] for hook in HOOKS}

    def _tell(self, kind: type[Check], hook: str, *args: Any) -> None:
        if check := self._checks.get(kind):
            self._run(kind, getattr(check, hook), *args)

    def _rest(self, kind: type[Check], until: int) -> None:
        was_resting, self._resting[kind] = kind in self._resting, until
        self._earliest_waking = min(self._resting.values())
        if not was_resting:
            self._index(kind)

    def _wake(self, kind: type[Check]) -> None:
        if self._resting.pop(kind, None) is not None:
            self._earliest_waking = min(self._resting.values(), default=math.inf)
            self._index(kind)

    def _ignore(self, kind: type[Check], hooks: Collection[str]) -> None:
        if hooks != self._ignored.get(kind, ()):
            self._ignored[kind] = hooks
            self._index(kind)

    def _wake_those_due(self, hook: str) -> None:
        """A step is counted from its first backward, but a check wants to see its forward too."""
        clock = self._state.clock
        done = clock.step - (not (hook in _FIRST_HOOKS and clock.step_looks_complete))
        if done >= self._earliest_waking:
            for kind in [kind for kind, until in self._resting.items() if until <= done]:
                self._wake(kind)

    def _run(self, kind: type[Check], callback: Callable[..., Any], *args: Any) -> Any:
        try:
            return callback(*args) if kind in self._checks else None
        except Exception as error:
            self._failed(kind, error)
            return None

    def _failed(self, kind: type[Check], error: Exception) -> None:
        cause = describe_failure(error)
        if kind not in self._checks:
            return
        check = self._checks.pop(kind)
        self._index(kind)
        if not self._state.has_lost_device():
            text = f"{kind.name}: switched off at step {self._state.clock.step} ({cause})"
            self._state.outbox.unchecked(f"check {kind.name}", text)
        try:
            if check:
                check.close()
        except Exception as second:
            self._failed(kind, second)

    def _index(self, kind: type[Check]) -> None:
        check = self._checks.get(kind)
        for hook in kind.hooks:
            listeners = [listener for listener in self._listeners[hook] if listener[0] is not kind]
            is_awake = hook in RARE_HOOKS or kind not in self._resting
            if check and is_awake and hook not in self._ignored.get(kind, ()):
                listeners.append((kind, getattr(check, hook)))
            self._listeners[hook] = listeners
