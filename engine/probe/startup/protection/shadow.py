"""An overlay made in Python, for where the kernel gives none.

A file is copied to the scratch folder before its first change, and one that is removed gets a
tombstone there. All of that is on disk, so every process of the replay sees the same tree.
"""

import errno
import hashlib
import io
import os
import posix
import stat
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

MAX_LINKS = 40  # as in Linux
_COPY_BYTES = 2**20


class Place(NamedTuple):
    path: str  # as the script sees it: absolute, and through no link
    real: str  # where it is, or else would be made
    shows_original: bool  # neither it nor a folder above it has been removed


def _error(number: int, path: object) -> OSError:
    return OSError(number, os.strerror(number), path)


def _mode(real: str) -> int:
    """0 if there is nothing."""
    try:
        return posix.lstat(real).st_mode
    except OSError:
        return 0


class Shadow:
    """Its methods take paths as the script gives them, and raise what the system would."""

    def __init__(self, scratch: str, shared: Sequence[str], hidden: Sequence[str] = ()) -> None:
        """What is in the `shared` folders is written as it is. `hidden` paths start as removed."""
        self._copies, self._tombstones = f"{scratch}/files", f"{scratch}/removed"
        self._shared = tuple(f"{folder}/" for folder in (*shared, "/dev", "/proc", "/sys"))
        self._hidden = set(hidden)
        for folder in (self._copies, self._tombstones):
            with suppress(FileExistsError):
                posix.mkdir(folder)

    def is_ours(self, real: str) -> bool:
        """Whether it may be written: no file of the user's is there."""
        is_in_memory = real.startswith("/dev/shm/") and not real.startswith(self._shared[:-3])
        return f"{real}/".startswith(self._shared) and not is_in_memory

    def cwd(self) -> str:
        return posix.getcwd().removeprefix(self._copies) or "/"

    def find(self, path: Any, follow: bool = True) -> Place:
        """`follow` says whether a link at its very end is followed."""
        text = os.fsdecode(path)
        if not text:
            raise _error(errno.ENOENT, path)
        whole = text.removeprefix(self._copies) if text[0] == "/" else f"{self.cwd()}/{text}"
        pending, trail, links = whole.split("/")[::-1], [Place("", "/", True)], 0
        while pending:
            name = pending.pop()
            if name == "..":
                del trail[max(len(trail) - 1, 1) :]
            elif name not in ("", "."):
                place = self._child(trail[-1], name)
                is_kernels = place.path.startswith(("/dev/std", "/dev/fd", "/proc/"))
                if (
                    not (follow or any(pending))
                    or is_kernels
                    or not stat.S_ISLNK(_mode(place.real))
                ):
                    trail.append(place)
                    continue
                if (links := links + 1) > MAX_LINKS:
                    raise _error(errno.ELOOP, path)
                target = posix.readlink(place.real).removeprefix(self._copies)
                pending += target.split("/")[::-1]
                del trail[1 if target.startswith("/") else len(trail) :]
        return trail[-1]

    def _child(self, folder: Place, name: str) -> Place:
        path = f"{folder.path}/{name}"
        if self.is_ours(path):
            return Place(path, path, True)
        is_removed = path in self._hidden or posix.access(self._tombstone(path), os.F_OK)
        shows, copy = folder.shows_original and not is_removed, self._copies + path
        has_copy = posix.access(copy, os.F_OK, follow_symlinks=False)
        return Place(path, copy if has_copy or not shows else path, shows)

    def _tombstone(self, path: str) -> str:
        return f"{self._tombstones}/{hashlib.blake2b(os.fsencode(path)).hexdigest()}"

    def to_read(self, path: Any, follow: bool = True) -> Any:
        """The path as it was given, if that leads to the right place."""
        place = self.find(path, follow)
        if place.real == place.path == os.path.abspath(os.fsdecode(path)):
            with suppress(OSError):
                if os.path.samestat(posix.lstat(path), posix.lstat(place.real)):
                    return path
        return place.real

    def to_write(self, path: Any, keep: bool = True, follow: bool = True) -> str:
        """The place of its copy, which has the contents too if `keep`."""
        place = self.find(path, follow)
        if self.is_ours(place.path):
            return place.path
        if not stat.S_ISDIR(_mode(self.find(os.path.dirname(place.path) or "/").real)):
            raise _error(errno.ENOENT, path)
        copy, folder = self._copies + place.path, self._copies
        for name in place.path.split("/")[1:-1]:
            with suppress(FileExistsError):
                posix.mkdir(folder := f"{folder}/{name}")
        if place.real != copy and (mode := _mode(place.real)):
            with suppress(FileExistsError):  # another process was quicker
                if stat.S_ISDIR(mode):
                    posix.mkdir(copy)
                elif stat.S_ISLNK(mode):
                    posix.symlink(posix.readlink(place.real), copy)
                else:
                    self._copy(place.real, copy, keep and stat.S_ISREG(mode))
        return copy

    def _copy(self, original: str, copy: str, keep: bool) -> None:
        unfinished = f"{self._tombstones}/{os.urandom(8).hex()}"
        _copy_bytes(original if keep else os.devnull, unfinished)
        info = posix.stat(original)
        posix.chmod(unfinished, stat.S_IMODE(info.st_mode))
        posix.utime(unfinished, ns=(info.st_atime_ns, info.st_mtime_ns))
        if not _mode(copy):
            _move(unfinished, copy)

    def to_write_whole(self, path: Any) -> str:
        """As `to_write`, with all that is in a folder."""
        copy = self.to_write(path, follow=False)
        if stat.S_ISDIR(_mode(copy)):
            for name in self.names_in(copy):
                self.to_write_whole(f"{copy}/{name}")
        return copy

    def names_in(self, path: Any) -> list[str]:
        place = self.find(path)
        names = posix.listdir(place.real)
        if self.is_ours(place.path) or not _mode(self._copies + place.path):
            return names
        if place.shows_original and stat.S_ISDIR(_mode(place.path or "/")):
            names = posix.listdir(place.path or "/") + posix.listdir(self._copies + place.path)
        return [name for name in dict.fromkeys(names) if _mode(self._child(place, name).real)]

    def to_enter(self, path: Any) -> str:
        """The original of a folder where there is one, for native code to read its files."""
        place = self.find(path)
        return place.path if place.shows_original and _mode(place.path) else place.real

    def remove(self, path: Any, is_folder: bool) -> None:
        place = self.find(path, follow=False)
        if not (mode := _mode(place.real)):
            raise _error(errno.ENOENT, path)
        if stat.S_ISDIR(mode) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self.names_in(path):
            raise _error(errno.ENOTEMPTY, path)
        copy = self.to_write(path, keep=False, follow=False)
        self._bury(place)
        (posix.rmdir if is_folder else posix.unlink)(copy)

    def _bury(self, place: Place) -> None:
        if place.shows_original and _mode(place.path) and not self.is_ours(place.path):
            io.FileIO(self._tombstone(place.path), "w").close()

    def rename(self, source: Any, target: Any) -> None:
        old, new = self.find(source, follow=False), self.find(target, follow=False)
        if not _mode(old.real):
            raise _error(errno.ENOENT, source)
        if old.path == new.path:
            return
        if stat.S_ISDIR(_mode(new.real)) and self.names_in(target):
            raise _error(errno.ENOTEMPTY, target)
        has_file = stat.S_ISREG(_mode(new.real)) and stat.S_ISREG(_mode(old.real))
        # Keeping what is about to be replaced would cost a copy of the whole checkpoint.
        _move(self.to_write_whole(source), self.to_write(target, not has_file, follow=False))
        self._bury(old)
        self._bury(new)


def _move(source: str, target: str) -> None:
    """The first version of Landlock, in Linux before 5.19, allows no move to another folder."""
    try:
        posix.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV or not stat.S_ISREG(_mode(source)):
            raise
        _copy_bytes(source, target)
        posix.unlink(source)


def _copy_bytes(source: str, target: str) -> None:
    with io.FileIO(source) as old, io.BufferedWriter(io.FileIO(target, "w")) as new:
        new.writelines(iter(lambda: old.read(_COPY_BYTES), b""))
