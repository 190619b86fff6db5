"""Sees module calls. Hooks would disturb torch.compile and turn off the transformer fast path."""

from __future__ import annotations

import functools
import threading
from typing import TYPE_CHECKING, Any

from torch.compiler import is_compiling
from torch.nn import Module
from torch.utils.data import get_worker_info

from ..compat.state import in_backward, is_recording, never_compiled, sequence_nr, transparent
from ..script.frames import hide_our_frames

if TYPE_CHECKING:
    from ..session import Probe

MAX_LOGGED = 200_000  # entries; a script may run forwards for ever with no backward


class _Thread(threading.local):
    inside = False


class ModuleCalls:
    def __init__(self, probe: Probe) -> None:
        self.called: set[int] = set()  # by id; whoever reads it clears it
        # Set it to a list to get (sequence number, id of the module, is entry) for each call.
        self.log: list[tuple[int, int, bool]] | None = None
        self._probe = probe
        self._thread = _Thread()

    def install(self) -> None:
        call, thread, called = Module._call_impl, self._thread, self.called
        enter_root, leave_root = self._enter_root, self._leave_root

        @functools.wraps(call)
        @transparent
        def _call_impl(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return call(module, *args, **kwargs)
            called.add(id(module))
            outermost = not thread.inside
            log = None
            try:
                seen = outermost and enter_root(module, args, kwargs)
                if self.log is not None:
                    log = self.log
                    _note(log, module, True)
                output = call(module, *args, **kwargs)
                if seen:
                    leave_root(module, output)
                return output
            except BaseException as error:
                hide_our_frames(error)
                raise
            finally:
                if log is not None:
                    _note(log, module, False)
                if outermost:
                    thread.inside = False

        self._probe.patches.set(Module, "_call_impl", _call_impl)

    @never_compiled
    def _enter_root(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        self._thread.inside = True
        probe = self._probe
        if not probe.active or in_backward() or get_worker_info():
            return False
        if id(module) not in probe.catalog.roots:
            probe.catalog.roots[id(module)] = module
        if is_recording():
            return False
        probe.notify("root_entered", module, args, kwargs)
        return True

    @never_compiled
    def _leave_root(self, module: Module, output: Any) -> None:
        self._probe.notify("root_left", module, output)


@never_compiled
def _note(log: list[tuple[int, int, bool]], module: Module, entering: bool) -> None:
    if len(log) < MAX_LOGGED:
        log.append((sequence_nr(), id(module), entering))
