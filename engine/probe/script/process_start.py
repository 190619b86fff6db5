"""Notes how this process was started. It is imported before the script can change any of that."""

import os
import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # importing the records would slow every process
    from ...records.starts import ProcessStart

_STARTED_AT = time.time()
_ENVIRONMENT = dict(os.environ)
try:
    _CWD = os.getcwd()
except OSError:
    _CWD = ""
# A child of `multiprocessing` needs its parent, and a program that was read from stdin is gone.
_STANDS_ALONE = "--multiprocessing-fork" not in sys.orig_argv and sys.argv[:1] not in (["-"], [""])
_COMMAND = [sys.executable, *sys.orig_argv[1:]] if _STANDS_ALONE else []
_SCRIPT = sys.argv[0] if _STANDS_ALONE and sys.argv[:1] not in ([], ["-m"], ["-c"]) else ""


def process_start() -> "ProcessStart":
    from ...records.starts import ProcessStart

    return ProcessStart(
        command=_COMMAND, script=_SCRIPT, cwd=_CWD, started_at=_STARTED_AT, environment=_ENVIRONMENT
    )
