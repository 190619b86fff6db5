"""Shows each event to the checks that have a hook for it, and switches off one that fails."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ...records.commands import Settings
from ..compat import features
from .check import HOOKS, Check
from .context import Context
from .guard import Guard, describe_failure
from .state import LoopState

Listener = tuple[type[Check], Callable[..., None]]


class Dispatcher:
    def __init__(self, state: LoopState, settings: Settings, guard: Guard) -> None:
        self._state, self._settings, self._guard = state, settings, guard
        self._checks: dict[type[Check], Check | None] = {}  # None while it is being built
        self._listeners: dict[str, list[Listener]] = {hook: [] for hook in HOOKS}

    def start(self, kinds: Sequence[type[Check]]) -> None:
        for kind in kinds:
            if lacking := [path for path, need in features.MISSING.items() if need in kind.needs]:
                text = f"{kind.name}: {features.lack(lacking[0])}"
                self._state.outbox.unchecked(f"needs {kind.name}", text)
                continue
            self._checks[kind] = None
            run = functools.partial(self._run, kind)
            if check := run(kind, Context(self._state, self._settings, run, self._guard.suspended)):
                self._checks[kind] = check
        self._index_listeners()

    def notify(self, hook: str, *args: Any) -> None:
        for kind, listener in self._listeners[hook]:
            try:
                listener(*args)
            except Exception as error:
                self._failed(kind, error)

    def close(self) -> None:
        self.notify("close")
        self._checks.clear()
        self._index_listeners()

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
        self._index_listeners()
        text = f"{kind.name}: switched off at step {self._state.clock.step} ({cause})"
        self._state.outbox.unchecked(f"check {kind.name}", text)
        try:
            if check:
                check.close()
        except Exception as second:
            self._failed(kind, second)

    def _index_listeners(self) -> None:
        for hook in HOOKS:
            self._listeners[hook] = [
                (kind, getattr(check, hook))
                for kind, check in self._checks.items()
                if check and getattr(kind, hook) is not getattr(Check, hook)
            ]
