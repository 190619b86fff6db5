"""Runs the script's code an extra time without its side effects reaching the script."""

import copy
import os
import pickle
import select
import signal
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from ...compat import accelerator
from ...compat.modes import DispatchMode
from ...training.placement import has_process_group
from .trial import Result

TIME_LIMIT_S = 300  # a copy of a process can hang on a lock that another thread held
Work = Callable[[Sequence[Any]], Result]


class _NoCollectives(DispatchMode):
    """Other ranks do not expect them."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("it talks to other ranks")
        return func(*args, **(kwargs or {}))


def isolated(work: Work, arguments: Sequence[Any]) -> Result:
    """In a forked copy of the process where that is possible, which undoes everything: counters,
    caches, private generators, output and crashes. Accelerators do not survive a fork."""
    if hasattr(os, "fork") and not accelerator.is_available():
        return _in_child(work, arguments)
    return in_process(work, arguments)


def in_process(work: Work, arguments: Sequence[Any]) -> Result:
    try:
        copies = [a if isinstance(a, torch.Tensor) else copy.deepcopy(a) for a in arguments]
    except Exception as error:
        return Result(unclear=f"its arguments cannot be copied ({error})")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _attempt(work, copies)


def _attempt(work: Work, arguments: Sequence[Any]) -> Result:
    try:
        if has_process_group():
            with _NoCollectives().while_unobserved():
                return work(arguments)
        return work(arguments)
    except Exception as error:
        return Result(unclear=f"it could not be run again ({type(error).__name__}: {error})")


def _in_child(work: Work, arguments: Sequence[Any]) -> Result:
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python 3.12 warns of a fork with threads
        child = os.fork()
    if child == 0:
        try:
            nowhere = os.open(os.devnull, os.O_RDWR)
            for stream in (0, 1, 2):
                os.dup2(nowhere, stream)
            torch.set_num_threads(1)  # OpenMP's threads were not copied
            with open(writer, "wb") as pipe:
                pickle.dump(_attempt(work, arguments), pipe)
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with open(reader, "rb") as pipe:
            waiting = select.poll()
            waiting.register(pipe, select.POLLIN)
            if not waiting.poll(TIME_LIMIT_S * 1000):
                return Result(unclear=f"it gave no answer in {TIME_LIMIT_S} s")
            answer = pipe.read()
    finally:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return pickle.loads(answer) if answer else Result(unclear="it crashed when run again")
