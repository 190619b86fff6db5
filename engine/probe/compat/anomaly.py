"""Has torch stamp each new autograd node with a value of ours, such as the line that made it.

In anomaly mode, torch calls `torch.fx.traceback.format_stack` for each new node and keeps the
result in the node's metadata. We turn that mode on without its test for NaN, and replace that
function. The script still sees and sets an anomaly mode of its own, which always wins.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .compiler import never_compiled
from .features import Feature, has, private
from .patches import OUR_FOLDER, Patches, hide_our_frames

_TORCH_KEY, _OUR_KEY = "traceback_", "torch_tui_stamp"
_format_stack = private("fx.traceback.format_stack", Feature.LINES)
_is_exporting_stacks = private("fx.traceback.has_preserved_node_meta", Feature.LINES)
_set_mode = torch.set_anomaly_enabled
_is_enabled, _checks_nan = torch.is_anomaly_enabled, torch.is_anomaly_check_nan_enabled
_STAMPING = (True, False)  # enabled, and whether it tests for NaN


class _Stack(list[str]):
    """What torch takes for a formatted stack. It is empty unless the script's own mode is on."""

    __slots__ = ("stamp",)
    stamp: Any


class Stamper:
    """`take` gives the stamp for a node that is being made now. It must not raise."""

    def __init__(self, take: Callable[[], Any]) -> None:
        self._take = take
        self._scripts_mode = self._applied = (_is_enabled(), _checks_nan())
        self._is_wanted = False
        self._holds = 0
        self._lock = threading.RLock()  # the script may set its mode on any thread

    def install(self, patches: Patches) -> None:
        if not has(Feature.LINES):
            return
        for name, stand_in in (
            ("set_anomaly_enabled", self._set_scripts_mode),
            ("is_anomaly_enabled", lambda: self._scripts_mode[0]),
            ("is_anomaly_check_nan_enabled", lambda: self._scripts_mode[1]),
        ):
            patches.set(
                torch, name, functools.wraps(getattr(torch, name))(functools.partial(stand_in))
            )
        patches.set(torch.fx.traceback, "format_stack", self._stack)

    def want(self, stamps: bool) -> None:
        if stamps != self._is_wanted and has(Feature.LINES):
            self._is_wanted = stamps
            self._apply()

    def hold(self, change: int) -> None:
        """No node is stamped while the holds add up to more than 0. Each backward pass holds,
        since in anomaly mode one that raises also prints a warning."""
        self._holds += change
        if self._is_wanted:
            self._apply()

    def hide_from_script(self, nodes: Iterable[Any]) -> None:
        """If the script has only now turned its mode on, torch would print our empty stacks."""
        for node in nodes if self._scripts_mode[0] else ():
            if node.metadata.get(_TORCH_KEY) == []:
                node.metadata[_OUR_KEY] = node.metadata.pop(_TORCH_KEY).stamp

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    @never_compiled
    def _set_scripts_mode(self, enabled: bool, check_nan: bool = True) -> None:
        with self._lock:
            try:
                _set_mode(enabled, check_nan)
            except TypeError as error:
                hide_our_frames(error)
                raise
            self._scripts_mode = self._applied = (enabled, check_nan)
            self._apply()

    def _apply(self) -> None:
        with self._lock:
            if (now := (_is_enabled(), _checks_nan())) != self._applied:  # set behind our back
                self._scripts_mode = now
            is_ours = self._is_wanted and self._holds <= 0 and not self._scripts_mode[0]
            self._applied = _STAMPING if is_ours else self._scripts_mode
            _set_mode(*self._applied)

    @never_compiled
    def _stack(self) -> list[str]:
        try:
            stack = _Stack()
            if self._scripts_mode[0] or _is_exporting_stacks():
                stack += (entry for entry in _format_stack() if OUR_FOLDER not in entry)
            stack.stamp = self._take()
            return stack
        except BaseException as error:  # such as KeyboardInterrupt
            hide_our_frames(error)
            raise


def stamp_of(node: Any) -> Any:
    """None if it was made while no node was being stamped."""
    metadata = node.metadata
    return getattr(metadata.get(_TORCH_KEY), "stamp", None) or metadata.get(_OUR_KEY)


def stamp(node: Any, value: Any) -> None:
    node.metadata[_OUR_KEY] = value


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    """For a pass of our own, in which the script's mode would raise at the first NaN."""
    mode = (_is_enabled(), _checks_nan())
    _set_mode(False, mode[1])
    try:
        yield
    finally:
        _set_mode(*mode)
