"""Runs what the user types at the prompt, in the frame at which the script stands."""

import ast
import contextlib
import ctypes
import io
import linecache
import sys
import threading
import traceback
from collections.abc import Collection, Iterator, Mapping
from types import FrameType
from typing import Any, NoReturn

import torch

from ...records.commands import Evaluate
from ...records.inspection import Evaluation
from ..script.variables import variables
from ..tensors.randomness import random_states_kept
from ..training.state import LoopState
from .current import current_step
from .stack import Stack

MAX_CHARS = 20_000
MAX_SOURCE_CHARS = 500_000
TIME_LIMIT_S = 60.0  # an endless loop would otherwise hold the paused script for ever
_FILE = "<prompt>"
_UNSET = object()
_scratch: dict[str, Any] = {}  # names made at the prompt, which the script must not see
_chosen: dict[tuple[int, ...], int] = {}  # the depth of the frame, for the latest pause alone


class TookTooLong(BaseException):
    def __str__(self) -> str:
        return f"interrupted after {TIME_LIMIT_S:g} s"


def answer(command: Evaluate, state: LoopState) -> Evaluation:
    stack, current = Stack(None), current_step(state)
    clock = state.clock
    pause = (clock.backward_calls, clock.optimizer_steps, id(stack.frame), stack.frame.f_lasti)
    if pause in _chosen:
        stack = Stack(_chosen[pause])
    else:
        _chosen.clear()
        for name in current:  # one that was set at an earlier pause would pass for this step's
            _scratch.pop(name, None)
    source, before = command.source, stack.depth
    # A U-Net has variables called `up` and `down`. With a number, they are still commands.
    is_variable = source.strip() in {**_scratch, **variables(stack.frame)}
    obeyed = None if is_variable else stack.obey(source)
    text, failed = obeyed or evaluate(source, stack.frame, current)
    _chosen[pause] = stack.depth
    if stack.depth == before:
        return Evaluation(request=command.request, text=text, failed=failed)
    code = "".join(linecache.getlines(stack.frame.f_code.co_filename))[:MAX_SOURCE_CHARS]
    return Evaluation(request=command.request, text=text, place=stack.place, source=code)


def evaluate(
    source: str, frame: FrameType, defaults: Mapping[str, Any] | None = None
) -> tuple[str, bool]:
    """What it printed, then its value or its error; and whether it failed.

    Assigning to one of the script's variables changes it, as in pdb. `defaults` are for the names
    that the frame lacks.
    """
    # One namespace, so that comprehensions and lambdas see the frame's locals.
    local = variables(frame)
    before = {**(defaults or {}), **_scratch, **frame.f_globals, **local}
    namespace = dict(before)
    printed = _Printed()
    failed = False
    # Drawing a random number to look at must not change the run.
    grad_mode_kept = torch.set_grad_enabled(torch.is_grad_enabled())
    with random_states_kept(), grad_mode_kept, _console(printed):
        try:
            with _time_limit():
                result = _run(source, namespace)
        except BaseException as error:
            result, failed = "".join(traceback.format_exception_only(error)), True
    _write_back(before, namespace, frame, local.keys())
    parts = (printed.text().rstrip("\n"), _shortened(result.rstrip("\n"), len(result)))
    return "\n".join(filter(None, parts)), failed


def _run(source: str, namespace: dict[str, Any]) -> str:
    tree = ast.parse(source.strip(), _FILE)
    last = tree.body[-1] if tree.body else None
    if isinstance(last, ast.Expr):
        tree.body.pop()
    exec(compile(tree, _FILE, "exec"), namespace)
    if not isinstance(last, ast.Expr):
        return ""
    value = eval(compile(ast.Expression(last.value), _FILE, "eval"), namespace)
    return "" if value is None and isinstance(last.value, ast.Call) else repr(value)


def _write_back(
    before: dict[str, Any], after: dict[str, Any], frame: FrameType, local: Collection[str]
) -> None:
    for name in before.keys() - after.keys():
        _scratch.pop(name, None)
    for name, value in after.items():
        if before.get(name, _UNSET) is value or name == "__builtins__":
            continue
        if name in local:
            frame.f_locals[name] = value
            if sys.version_info < (3, 13):  # until then, `f_locals` is a copy
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        else:
            (frame.f_globals if name in frame.f_globals else _scratch)[name] = value


def _shortened(text: str, length: int) -> str:
    if length <= MAX_CHARS:
        return text
    return f"{text[:MAX_CHARS]}… ({length - MAX_CHARS:,} more characters)"


class _Printed(io.StringIO):
    length = 0

    def write(self, text: str) -> int:
        super().write(text[: max(0, MAX_CHARS - self.length)])
        self.length += len(text)
        return len(text)

    def close(self) -> None:
        pass

    def text(self) -> str:
        return _shortened(self.getvalue(), self.length)


class _NoInput(io.StringIO):
    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise EOFError("code typed at this prompt cannot read input or start a debugger")

    read = readline = readlines = __next__ = _refuse


class _Diverted:
    """Stands in for a standard stream. Only the prompt's own use of it is diverted."""

    def __init__(self, original: Any, substitute: Any) -> None:
        self.original = original
        self.substitute = substitute
        self.thread: int | None = threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        ours = threading.get_ident() == self.thread
        return getattr(self.substitute if ours else self.original, name)

    def __iter__(self) -> Iterator[str]:
        return self.__getattr__("__iter__")()


@contextlib.contextmanager
def _console(printed: _Printed) -> Iterator[None]:
    no_input = _NoInput()
    streams = {
        name: _Diverted(getattr(sys, name), substitute)
        for name, substitute in (("stdin", no_input), ("stdout", printed), ("stderr", printed))
    }
    hook, sys.breakpointhook = sys.breakpointhook, no_input.read
    vars(sys).update(streams)
    try:
        yield
    finally:
        sys.breakpointhook = hook
        for name, stream in streams.items():
            stream.thread = None  # a logging handler made meanwhile still holds it
            setattr(sys, name, stream.original)


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """It takes effect between bytecodes, so a long call into C ends first."""
    thread = ctypes.c_ulong(threading.get_ident())
    interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
    timer = threading.Timer(TIME_LIMIT_S, interrupt, (thread, ctypes.py_object(TookTooLong)))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()  # an interruption that is under way arrives here, not in the script
