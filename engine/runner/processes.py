"""Finds and signals a script's processes, orphans and those in other process groups included."""

import itertools
import os
import re
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from ..records.commands import SETTINGS_VARIABLE

_EXIT_CODE_FIELD = 49  # of /proc/PID/stat, counted from the state
# These pass each signal on to their child, which would then get it twice.
_FORWARDERS = {"uv"}


class Job:
    """The script, each process that has inherited this run's settings, and their descendants.

    The process group cannot tell, since a headless script shares ours with the rest of a pipeline.
    """

    def __init__(self, script_pid: int, settings: str) -> None:
        self.script_pid = script_pid
        self._settings = settings
        script = psutil.Process(script_pid)
        self._started_at = script.create_time()
        self._known = [script]

    def members(self) -> list[psutil.Process]:
        """Those that are alive. A process stays a member after its parent has gone."""
        found = living(self._known)
        children: dict[int, list[psutil.Process]] = {}
        for pid in set(psutil.pids()) - {process.pid for process in found}:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.create_time() >= self._started_at:
                    siblings = children.setdefault(process.ppid(), [])
                    (found if self._has_settings(process) else siblings).append(process)
        for process in found:  # the list grows as it is walked
            found += children.pop(process.pid, [])
        self._known = living(found)
        return self._known

    def _has_settings(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.environ().get(SETTINGS_VARIABLE) == self._settings
        return False

    def signal_all(self, number: int) -> None:
        send(number, (process.pid for process in self.members()))

    def signal_group(self, number: int) -> None:
        """Signals the members in the script's process group, as a terminal would."""
        group = group_of(self.script_pid)
        members = (process for process in self.members() if group_of(process.pid) == group)
        send(number, (process.pid for process in members if not _forwards_signals(process)))

    def written_bytes(self) -> int:
        """How much the members have written to storage; 0 where the system does not say."""
        total = 0
        for process in self.members():
            with suppress(psutil.Error, AttributeError):
                total += process.io_counters().write_bytes
        return total


def _forwards_signals(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name() in _FORWARDERS and bool(process.children())
    return False


def living(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    alive = []
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def lineage(pid: int, root_pid: int) -> list[psutil.Process]:
    """From the root down to this process; empty if it is no descendant of the root."""
    with suppress(psutil.Error):
        line = [process := psutil.Process(pid), *process.parents()][::-1]
        return list(itertools.dropwhile(lambda ancestor: ancestor.pid != root_pid, line))
    return []


def surroundings(pid: int) -> tuple[str, dict[str, str]]:
    """Its working folder and the environment that it started with, if it is there to be asked."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.cwd(), process.environ()
    return "", {}


def has_handler(pid: int, number: int) -> bool:
    """Whether it catches that signal; True where the system does not say."""
    with suppress(OSError):
        if mask := re.search(rb"^SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes(), re.M):
            return bool(int(mask[1], 16) >> (number - 1) & 1)
    return True


def send(number: int, pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def group_of(pid: int) -> int | None:
    with suppress(OSError):
        return os.getpgid(pid)
    return None


def stat_fields(pid: int) -> list[bytes]:
    """Those of /proc/PID/stat from the state on: the name before it may hold spaces."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def unreaped_return_code(pid: int) -> int | None:
    """As `Popen.returncode`, for a failed process that its parent has not yet waited for.

    psutil does not give this field.
    """
    try:
        fields = stat_fields(pid)
    except OSError:
        return None
    if len(fields) <= _EXIT_CODE_FIELD or not (status := int(fields[_EXIT_CODE_FIELD])):
        return None
    return os.waitstatus_to_exitcode(status) if fields[0] != b"T" else None


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
