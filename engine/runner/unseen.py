"""Finds out which Python processes of a run went unwatched, and why."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from ..python_options import isolating_option
from ..records.commands import SETTINGS_VARIABLE
from .plan import BOOT_FOLDER, PARENT_VARIABLE
from .processes import Job, stat_fields

_ELSEWHERE = {"ssh", "pdsh", "srun", "sbatch", "salloc", "qsub", "bsub", "docker", "podman"}
_ELSEWHERE |= {"kubectl", "apptainer", "singularity", "enroot", "sudo", "tmux", "screen"}
_NEVER_EXECUTED = 0x40  # a flag in /proc/PID/stat
_FLAGS_FIELD = 6  # of that file, counted from the state


class Boots:
    """Reads the word that each interpreter leaves as it starts, in `boot/sitecustomize.py`."""

    def __init__(self, folder: str) -> None:
        self.pids: set[int] = set()
        self.with_torch: dict[int, str] = {}  # by pid: the interpreter and its torch
        self._file = os.open(os.path.join(folder, "boots"), os.O_RDONLY | os.O_CREAT, 0o600)
        self._unread = b""

    def read(self) -> Iterator[str]:
        """Gives each new reason why a probe could not start."""
        while chunk := os.read(self._file, 2**16):
            *lines, self._unread = (self._unread + chunk).split(b"\n")
            for line in lines:
                with suppress(ValueError):  # a line was cut, on a full disk
                    pid, python, torch, problem = json.loads(line)
                    self.pids.add(pid)
                    if torch:
                        self.with_torch[pid] = f"{python} with torch {torch}"
                    if problem:
                        yield f"{python}: {problem}"

    def close(self) -> None:
        os.close(self._file)


class Lookout:
    """Looks among a launcher's processes for those that our probe cannot have reached."""

    def __init__(self, job: Job, boots: Boots, words: Collection[str]) -> None:
        """`words` are those of the command."""
        self._job, self._boots = job, boots
        self._carriers = _ELSEWHERE.intersection(map(os.path.basename, words))

    def look(self, trainers: Collection[int]) -> Iterator[str]:
        """Gives a reason for each process that has loaded torch with no probe."""
        for process in self._job.members():
            with suppress(psutil.Error, OSError):
                self._carriers |= _ELSEWHERE & {process.name()}
                if process.pid in self._boots.pids or not _has_torch(process) or _is_fork(process):
                    continue
                is_helper = any(parent.pid in trainers for parent in process.parents())
                if not is_helper and (why := _why_unseen(process)):
                    yield f"{_name(process)}: {why}"

    def left_behind(self, trainers: Collection[int], has_trained: bool) -> str:
        """After the command has ended, a reason why training may be going on without us."""
        for process in self._job.members():
            with suppress(psutil.Error):
                if process.pid in trainers or _may_come_to_train(process, has_trained):
                    why = "it runs on in the background after the command has ended"
                    return f"{_name(process)}: {why}. End the shell script with `wait`"
        return ""

    def why_nothing_trained(self) -> str:
        """Empty if, for all we know, the command did not train."""
        if self._carriers:
            return (
                f"whatever {' and '.join(sorted(self._carriers))} started: it is out of our reach. "
                "Put `tui run` inside it, in front of the script"
            )
        if self._boots.pids:
            return ""
        return (
            "the command: no Python that it started reached us. It may have replaced PYTHONPATH, "
            "cleared the environment, used python -I, or left this machine or container"
        )


def _name(process: psutil.Process) -> str:
    """Its options are left out, as they may hold a secret."""
    program, *words = process.cmdline() or ["?"]
    script = next((word for word in words if not word.startswith("-")), "")
    return f"{os.path.basename(program)} {script.partition(chr(10))[0][:100]}".strip()


def _may_come_to_train(process: psutil.Process, has_trained: bool) -> bool:
    """A script's own helpers do not count. Beside training, nor does a tool such as TensorBoard."""
    is_python = os.path.basename(process.exe()).lower().startswith("python")
    if not is_python or PARENT_VARIABLE in process.environ():
        return False
    return not has_trained or any(word.endswith(".py") for word in process.cmdline())


def _has_torch(process: psutil.Process) -> bool:
    """`psutil.Process.memory_maps` would count every page."""
    return b"/libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()


def _is_fork(process: psutil.Process) -> bool:
    """Such as a DataLoader's worker, which has its parent's probe. A sandbox may hide the flag."""
    fields = stat_fields(process.pid)
    parent = process.parent()
    is_alike = parent is not None and parent.cmdline() == process.cmdline()
    return is_alike or bool(int(fields[_FLAGS_FIELD]) & _NEVER_EXECUTED)


def _why_unseen(process: psutil.Process) -> str:
    variables, words = process.environ(), process.cmdline()
    if not words:  # it is exiting, and its environment has gone
        return ""
    if SETTINGS_VARIABLE not in variables:
        return f"its environment was cleared. Pass {SETTINGS_VARIABLE} and PYTHONPATH on to it"
    if option := isolating_option(words[1:]):
        return f"python {option} keeps our probe out. Leave that option out"
    if str(BOOT_FOLDER) not in variables.get("PYTHONPATH", "").split(os.pathsep):
        return "its PYTHONPATH was replaced. Add to it instead, as in PYTHONPATH=.:$PYTHONPATH"
    return ""
