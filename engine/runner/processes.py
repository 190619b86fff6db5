"""Finds and signals a script's processes, those that have left its process group included."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")
_EXIT_CODE_FIELD = 49  # of /proc/PID/stat, counted from the state


class Process(NamedTuple):
    pid: int
    parent: int
    group: int


class ProcessTree:
    """Tracked by process group, since a group outlives the parent that links it to the script."""

    def __init__(self, root: int) -> None:
        self._groups = {root}  # the script leads its own session

    def adopt(self, pid: int) -> None:
        """Remember a rank, which torchrun starts in a session of its own."""
        with suppress(OSError):
            if (group := os.getpgid(pid)) != os.getpgrp():
                self._groups.add(group)

    def refresh(self) -> list[int]:
        """The living members."""
        table = _living_processes()
        members: set[int] = set()
        while found := [
            process
            for process in table
            if process.pid not in members
            and (process.group in self._groups or process.parent in members)
        ]:
            members.update(process.pid for process in found)
            self._groups.update(process.group for process in found)
        self._groups &= {process.group for process in table}  # a dead group's id may be used again
        return list(members)

    def forget_dead(self) -> None:
        for group in list(self._groups):
            try:
                os.killpg(group, 0)
            except OSError:
                self._groups.discard(group)

    def send(self, number: int) -> None:
        self.refresh()
        for group in list(self._groups):
            signal_group(group, number)

    def written_bytes(self) -> int:
        """How much its members have written to storage; 0 where the system does not say."""
        total = 0
        for pid in self.refresh():
            with suppress(OSError, IndexError):
                total += int((PROC / f"{pid}/io").read_text().split("write_bytes:")[1].split()[0])
        return total


def signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def unreaped_return_code(pid: int) -> int | None:
    """As `Popen.returncode`, for a failed process that its parent has not yet waited for."""
    fields = _stat(str(pid))
    if len(fields) <= _EXIT_CODE_FIELD or not (status := int(fields[_EXIT_CODE_FIELD])):
        return None
    return os.waitstatus_to_exitcode(status) if fields[0] != b"T" else None


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _stat(pid: str) -> list[bytes]:
    try:
        return (PROC / pid / "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def _living_processes() -> list[Process]:
    if (PROC / "self/stat").exists():
        rows = [[pid.encode(), *_stat(pid)[:3]] for pid in os.listdir(PROC) if pid.isdigit()]
    else:
        listing = subprocess.run(["ps", "-Ao", "pid=,stat=,ppid=,pgid="], capture_output=True)
        rows = [line.split() for line in listing.stdout.splitlines()]
    living = (row for row in rows if len(row) == 4 and not row[1].startswith(b"Z"))
    return [Process(int(pid), int(parent), int(group)) for pid, _, parent, group in living]
