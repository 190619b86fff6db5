"""Finds the files that a script has written, which a restart could destroy.

The script's processes note the paths that they write. Native code and other programs note nothing,
so the folders where a script's files are likely to be are also searched for recent changes.
"""

import itertools
import os
import stat
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

MAX_ENTRIES = 20_000  # that are looked at under one folder, so that a dataset does not take long
MAX_FOLDER_ENTRIES = MAX_ENTRIES // 4  # of those, in any one listing
MAX_HIDDEN = 500  # their paths must fit in one variable of the environment
CLOCK_SLACK_S = 0.02  # files are stamped by a coarser clock
_CACHES = ("__pycache__", ".pytest_cache", ".triton", "torchinductor_*")
_EDITED_BY_THE_USER = (".py", ".ipynb", "~")


class WrittenFiles:
    """Make it before the script's first try. It covers every try from then on."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="torch-tui-", ignore_cleanup_errors=True)
        self.log = os.path.join(self._folder.name, "writes")  # see `startup/writes.py`
        with open(self.log, "wb") as log:
            self._since_ns = os.fstat(log.fileno()).st_mtime_ns
        self._likely = [os.getcwd(), *(word.rpartition("=")[2] for word in arguments)]

    def find(self, ours: Iterable[str]) -> list[str]:
        """Absolute paths, the largest file first. `ours` are files and folders to leave out."""
        with open(self.log, "rb") as log:
            noted = [os.fsdecode(name) for name in log.read().split(b"\0") if name]
        found = set(filter(os.path.isfile, noted))  # whatever a file server's clock says of them
        seen: set[str] = set()
        for path in filter(None, (*noted, *self._likely)):
            found.update(filter(self._has_changed, _files_at(os.path.realpath(path), seen)))
        left_out = tuple(os.path.realpath(path) + os.sep for path in (*ours, self._folder.name))
        sizes = {}
        for path in map(os.path.realpath, found):
            if not (path + os.sep).startswith(left_out) and not _is_cached(path):
                with suppress(OSError):
                    sizes[path] = os.path.getsize(path)
        return sorted(filter(sizes.get, sizes), key=lambda path: (-sizes[path], path))

    def _has_changed(self, path: str) -> bool:
        with suppress(OSError):
            info = os.stat(path)
            changed_ns = max(info.st_mtime_ns, info.st_ctime_ns)  # a move keeps the former
            return stat.S_ISREG(info.st_mode) and changed_ns > self._since_ns
        return False

    def close(self) -> None:
        self._folder.cleanup()


def _is_cached(path: str) -> bool:
    return any(fnmatchcase(part, cache) for part in path.split(os.sep) for cache in _CACHES)


def _files_at(root: str, seen: set[str]) -> Iterator[str]:
    """The shallowest first. `seen` holds the folders that have been listed already."""
    if not os.path.isdir(root):
        yield from [] if root.endswith(_EDITED_BY_THE_USER) else [root]
        return
    folders, room = deque([root]), MAX_ENTRIES
    while folders and room > 0:
        folder = folders.popleft()
        if folder in seen or os.path.exists(os.path.join(folder, "pyvenv.cfg")):
            continue
        seen.add(folder)
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, MAX_FOLDER_ENTRIES):
                room -= 1
                if entry.name.startswith(".") or entry.name.endswith(_EDITED_BY_THE_USER):
                    continue
                if entry.is_dir():
                    folders.append(os.path.realpath(entry.path))
                else:
                    yield entry.path


def written_between(
    start_s: float, end_s: float | None, arguments: Sequence[str], ours: Sequence[str]
) -> list[str]:
    """The files, and the folders with nothing else in them, that last changed in that time.

    It looks in the working folder, and at what the `arguments` name. Times are Unix times.
    """
    left_out, room = set(map(os.path.realpath, ours)), MAX_ENTRIES

    def search(path: str) -> list[str]:
        nonlocal room
        room -= 1
        name = os.path.basename(path)
        if (
            room < 0
            or path in left_out
            or name.startswith(".")
            or name.endswith(_EDITED_BY_THE_USER)
        ):
            return []
        with suppress(OSError):
            info = os.lstat(path)
            is_new = start_s - CLOCK_SLACK_S <= info.st_mtime <= (end_s or float("inf"))
            is_folder = stat.S_ISDIR(info.st_mode)
            inside = _newest_first(path) if is_folder else []
            found = [one for entry in inside for one in search(entry)]
            return [path] if is_new and found == inside else found
        return []

    named = {os.path.realpath(word.rpartition("=")[2]) for word in arguments}
    roots = [
        *(path for path in named if not f"{os.getcwd()}/".startswith(path.rstrip("/") + "/")),
        *_newest_first(os.getcwd()),
    ]
    return list(dict.fromkeys(one for root in roots for one in search(root)))[:MAX_HIDDEN]


def _newest_first(folder: str) -> list[str]:
    """So that a dataset does not use up the search before it has come to the outputs."""
    changed_at = {}
    with os.scandir(folder) as entries:
        for entry in itertools.islice(entries, MAX_FOLDER_ENTRIES):
            with suppress(OSError):  # a job that still runs may have removed it since
                changed_at[entry.path] = entry.stat(follow_symlinks=False).st_mtime
    return sorted(changed_at, key=lambda path: -changed_at[path])
