"""Observes a method of a package that the script may or may not come to import."""

import functools
import sys

from ..compat.imports import after_import
from ..compat.patches import Observer, Patches


def observe_method(
    patches: Patches, module: str, owner: str, method: str, observer: Observer
) -> None:
    """`owner` is a class. A release that lacks it, or the method, is left alone."""

    def observe() -> None:
        found = getattr(sys.modules[module], owner, None)
        if found is not None and method in vars(found):
            patches.observe(found, method, observer)

    after_import(module, functools.partial(patches.guard.enter, observe))
