"""Which Python runs a script. Ours need not have torch, as after `pipx install`."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec

from .errors import Refusal

ANSWER_S = 60  # a network file system can be slow
# A folder of that name with no code in it has a spec too, with no origin.
_HAS_TORCH = "import importlib.util as u, sys; sys.exit(not u.find_spec('torch').origin)"


def python_with_torch() -> str:
    """Our own if it has torch, or else that of the active environment."""
    if (spec := find_spec("torch")) and spec.origin:
        return sys.executable
    tried = list(dict.fromkeys(_active_pythons()))
    if python := next(filter(_has_torch, tried), None):
        return python
    raise Refusal(
        f"found no Python with torch (tried {', '.join(dict.fromkeys([sys.executable, *tried]))}). "
        "Activate the script's environment, or name it: tui run -- PATH/TO/python SCRIPT"
    )


def _active_pythons() -> Iterator[str]:
    """First what `python` would run."""
    folders = os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX"), ".venv"
    own = (os.path.join(folder, "bin", "python") for folder in folders if folder)
    for name in ("python", "python3", *own):
        if path := shutil.which(name):
            yield os.path.abspath(path)


def _has_torch(python: str) -> bool:
    with suppress(OSError, subprocess.TimeoutExpired):
        command = [python, "-c", _HAS_TORCH]
        asked = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=ANSWER_S
        )
        return asked.returncode == 0
    return False
