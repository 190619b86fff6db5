"""Chooses how a replay is kept from changing the user's files. See docs/replay.md."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from ..python_options import isolating_option

Way = Literal["overlay", "read-only", "python"]
WAYS: tuple[Way, ...] = ("overlay", "read-only", "python")  # the strongest first
TRIAL_S = 20.0  # a file server that hangs would hold up the overlays for ever
_GUARD = str(Path(__file__).with_name("guard.py"))
# What a script must be able to do to a folder under the overlay, and must fail to do otherwise.
_TRIAL = """
import os, shutil, sys
way, folder = sys.argv[1:]
try:
    shutil.rmtree(folder); os.mkdir(folder); open(folder + "/new", "w").close()
except PermissionError:
    sys.exit(way == "overlay")
"""


class Protection:
    """Call `close` once the script has ended: that discards all that it wrote."""

    def __init__(self, arguments: Sequence[str], ways: Sequence[Way] = WAYS) -> None:
        """`arguments` are those of the script, which will run in the working folder."""
        self._folder = os.path.realpath(tempfile.mkdtemp(prefix="tui-", dir=_short_temp()))
        self._needed = sorted(set(_likely_outputs(arguments)))
        self.way = next(way for way in ways if way == "python" or self._works(way))

    def wrapper(self, hidden: Sequence[str] = (), uploads: bool = False) -> tuple[str, ...]:
        """The words to put before a command. It will not see the `hidden` paths."""
        return self._wrapper(self.way, hidden, uploads)

    def _wrapper(self, way: Way, hidden: Sequence[str], uploads: bool) -> tuple[str, ...]:
        settings = {
            "way": way,
            "scratch": self._folder,
            "needed": self._needed,
            "hidden": list(hidden),
            "uploads": uploads,
        }
        return sys.executable, "-I", "-S", _GUARD, json.dumps(settings)

    def _works(self, way: Way) -> bool:
        """Tries it on a folder of our own, since a kernel may accept a rule and not enforce it."""
        folder = Path(self._folder, way)
        folder.mkdir()
        (folder / "kept").touch()
        trial = [*self._wrapper(way, (), False), sys.executable, "-I", "-S", "-c", _TRIAL]
        with suppress(subprocess.SubprocessError):
            quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            subprocess.run([*trial, way, folder], timeout=TRIAL_S, check=True, **quiet)  # type: ignore[call-overload]
            return os.listdir(folder) == ["kept"]
        return False

    def close(self) -> None:
        for parent, folders, _ in os.walk(self._folder):  # an overlay locks its work folders
            for path in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(path):
                    with suppress(OSError):
                        os.chmod(path, 0o700)
        shutil.rmtree(self._folder, ignore_errors=True)


def runs_our_start_up(command: Sequence[str]) -> bool:
    """Whether it is a Python that reads PYTHONPATH. With no help from the kernel, it has to be."""
    return os.path.basename(command[0]).startswith("python") and not isolating_option(command[1:])


def _short_temp() -> str:
    """The script's temporary folder will be inside, and a socket's path must fit in 104 bytes."""
    usual = os.path.realpath(tempfile.gettempdir())
    return usual if len(usual) <= 32 or not os.access("/tmp", os.W_OK) else "/tmp"


def _likely_outputs(arguments: Sequence[str]) -> Iterator[str]:
    """The writable folders that the working folder and the arguments name, or link to."""
    paths = [os.getcwd(), *(word.rpartition("=")[2] for word in arguments)]
    with suppress(OSError), os.scandir() as entries:
        paths += [entry.path for entry in entries if entry.is_symlink() and entry.is_dir()]
    for path in map(os.path.realpath, paths):
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        if os.access(path, os.W_OK) and path not in ("/", "/dev"):
            yield path
