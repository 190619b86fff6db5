"""Recognises the script's numpy values. Torch does not require numpy, so we never import it."""

import sys
from typing import Any


def numpy_classes(*names: str) -> tuple[type[Any], ...]:
    """Those of these names, such as "ndarray". There are none while numpy is not loaded."""
    numpy = sys.modules.get("numpy")
    return tuple(getattr(numpy, name) for name in names if hasattr(numpy, name))
