"""`--gradcheck`: checks each of the user's Functions on the first inputs that it is given."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from ...compat.features import Feature, has
from ...compat.modes import is_recording
from ...script.frames import is_user_file
from ...tensors.readable import floating
from ...training.check import Check
from ...training.context import Context
from ...training.events import FunctionCall, LoopCall
from .explicit import report
from .isolation import isolated
from .trial import Result, Trial, is_continuous


class GradcheckFlag(Check):
    name = "--gradcheck"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._checked: set[tuple[Any, Any]] = set()  # by code: a class may be made at every step

    def loop_call(self, call: LoopCall) -> None:
        if isinstance(call, FunctionCall):
            self._seen(*call)

    def _seen(self, kind: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        codes = _codes(kind)
        if codes in self._checked or not _is_users(kind) or is_recording():
            return
        checked = [i for i, a in enumerate(arguments) if is_continuous(a) and a.requires_grad]
        if not checked or any(floating(arguments[index]) is None for index in checked):
            return
        self._checked.add(codes)
        function = functools.partial(kind.apply, **keywords) if keywords else kind.apply

        def work(copies: Sequence[Any]) -> Result:
            return Trial(function, copies, checked).run(second_order=False)

        with self.context.suspended():
            result = isolated(work, arguments)
        report(self.context, kind.apply, result, explicit=False)

    def process_ended(self) -> None:
        if not (self.context.settings.gradcheck and has(Feature.GRADCHECK)):
            return
        kinds: list[Any] = [torch.autograd.Function]
        for kind in kinds:
            kinds += kind.__subclasses__()
        for kind in kinds[1:]:
            if _is_users(kind) and _codes(kind) not in self._checked and not kind.__subclasses__():
                text = "it was never called with gradients, outside compiled code and torch.func"
                self.context.unchecked(
                    f"gradcheck {kind.__name__}", f"the backward of {kind.__name__}: {text}"
                )


def _codes(kind: Any) -> tuple[Any, Any]:
    forward, backward = (inspect.unwrap(method) for method in (kind.forward, kind.backward))
    return getattr(forward, "__code__", None), getattr(backward, "__code__", None)


def _is_users(kind: Any) -> bool:
    return any(code is not None and is_user_file(code.co_filename) for code in _codes(kind))
