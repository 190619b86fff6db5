"""Starts the script's process, with its streams, its process group and its ignored signals."""

import fcntl
import os
import signal
import subprocess
import termios
from contextlib import suppress
from functools import partial

from .plan import RunPlan
from .streams import Streams


def spawn(plan: RunPlan, environment: dict[str, str], streams: Streams) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(
        plan.command_line(),
        env=environment,
        stdin=streams.stdin_fd,
        stdout=streams.stdout_fd,
        stderr=streams.stderr_fd,
        close_fds=False,  # ours are not inheritable; those we were given, as by `<(...)`, are
        preexec_fn=partial(_prepare, plan),
    )
    streams.close_script_ends()
    return process


def _prepare(plan: RunPlan) -> None:
    """Runs in the new process, before it becomes the script."""
    for number in plan.ignored_signals:
        signal.signal(number, signal.SIG_IGN)
    if plan.leaves_the_terminal:  # a new session would do as much, but then `os.setpgrp()` raises
        os.setpgid(0, 0)
        with suppress(OSError):  # there may be no terminal
            fcntl.ioctl(os.open("/dev/tty", os.O_RDONLY), termios.TIOCNOTTY)
