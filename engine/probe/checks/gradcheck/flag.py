"""`--gradcheck`: checks each of the user's Functions on the first inputs that it is given."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling

from ...compat.patches import observed
from ...compat.state import is_recording, never_compiled
from ...script.frames import is_user_file
from ...tensors.non_finite import readable
from ...training.check import Check
from .explicit import report
from .isolation import isolated
from .trial import Result, Trial, is_continuous

if TYPE_CHECKING:
    from ...session import Probe


class GradcheckFlag(Check):
    name = "--gradcheck"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._checked: set[tuple[Any, Any]] = set()  # by code: a class may be made at every step

    def install(self) -> None:
        """`Function.apply` passes its arguments through this helper. Wrapping `apply` itself would
        put our frame in tracebacks, and Dynamo knows it by its identity."""
        if not self.probe.settings.gradcheck:
            return
        if not hasattr(torch.autograd.Function.apply, "__func__"):
            self._wrap_apply()
            return
        helpers = torch._functorch.utils
        unwrap = helpers.unwrap_dead_wrappers
        apply_code = torch.autograd.Function.apply.__func__.__code__

        @functools.wraps(unwrap)
        @never_compiled
        def unwrap_dead_wrappers(arguments: Any) -> Any:
            arguments = unwrap(arguments)
            if not is_compiling() and torch.is_grad_enabled():
                caller = sys._getframe(1)
                if caller.f_code is apply_code:
                    given = caller.f_locals
                    self.probe.guarded(self, self._seen, given["cls"], arguments, given["kwargs"])
            return arguments

        self.probe.patches.set(helpers, "unwrap_dead_wrappers", unwrap_dead_wrappers)

    def _wrap_apply(self) -> None:
        """From torch 2.14 on, `apply` is written in C and calls no such helper."""
        apply = vars(torch.autograd.Function)["apply"]

        def before(kind: Any, *arguments: Any, **keywords: Any) -> None:
            if torch.is_grad_enabled():
                self.probe.guarded(self, self._seen, kind, arguments, keywords)

        self.probe.patches.set(
            torch.autograd.Function, "apply", classmethod(observed(apply, before))
        )

    def _seen(self, kind: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        codes = _codes(kind)
        if codes in self._checked or not _is_users(kind) or is_recording():
            return
        checked = [i for i, a in enumerate(arguments) if is_continuous(a) and a.requires_grad]
        if not checked or any(readable(arguments[index]) is None for index in checked):
            return
        self._checked.add(codes)
        function = functools.partial(kind.apply, **keywords) if keywords else kind.apply

        def work(copies: Sequence[Any]) -> Result:
            return Trial(function, copies, checked).run(second_order=False)

        self.probe.active = False
        try:
            result = isolated(work, arguments)
        finally:
            self.probe.active = True
        report(self.probe, kind.apply, result, explicit=False)

    def finish(self) -> None:
        if not self.probe.settings.gradcheck:
            return
        kinds: list[Any] = [torch.autograd.Function]
        for kind in kinds:
            kinds += kind.__subclasses__()
        for kind in kinds[1:]:
            if _is_users(kind) and _codes(kind) not in self._checked and not kind.__subclasses__():
                text = "it was never called with gradients, outside compiled code and torch.func"
                self.probe.unchecked(
                    f"gradcheck {kind.__name__}", f"the backward of {kind.__name__}: {text}"
                )


def _codes(kind: Any) -> tuple[Any, Any]:
    forward, backward = (inspect.unwrap(method) for method in (kind.forward, kind.backward))
    return getattr(forward, "__code__", None), getattr(backward, "__code__", None)


def _is_users(kind: Any) -> bool:
    return any(code is not None and is_user_file(code.co_filename) for code in _codes(kind))
