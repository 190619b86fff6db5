"""Sends Python's own calls on files to the shadow, and refuses any change that gets past."""

import builtins
import functools
import importlib
import os
import posix
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .shadow import Shadow
from .stand_ins import Function, replace_everywhere

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_READERS = ("stat", "access", "statvfs", "listxattr", "getxattr")
_EDITORS = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "chflags")
_OF_LINKS = ("lchmod", "lchown", "lchflags")
_MAKERS = ("mkdir", "mkfifo", "mknod")
# The audit events of changes, with the positions of their paths.
_EVENTS = {"os.rename": [0, 1], "os.link": [0, 1], "os.symlink": [1]}
_EVENTS |= {f"os.{name}": [0] for name in (*_EDITORS, "mkdir", "remove", "rmdir")}


def is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def redirect_file_calls(shadow: Shadow) -> None:
    calls = _Calls(shadow)
    functions: dict[Function, Function] = {
        builtins.open: functools.partial(calls.open, builtins.open),
        posix.getcwd: shadow.cwd,
        posix.getcwdb: lambda: os.fsencode(shadow.cwd()),
        posix.open: calls.os_open,
        posix.listdir: calls.listdir,
        posix.scandir: calls.scandir,
        posix.symlink: calls.symlink,
        posix.link: calls.link,
        posix.rename: calls.rename,
        posix.replace: calls.rename,
        posix.rmdir: functools.partial(calls.remove, posix.rmdir),
        posix.unlink: functools.partial(calls.remove, posix.unlink),
        posix.remove: functools.partial(calls.remove, posix.remove),
    }
    places: dict[tuple[str, ...], Callable[[Any, bool], Any]] = {
        _READERS: shadow.to_read,
        ("lstat", "readlink"): lambda path, _: shadow.to_read(path, follow=False),
        _EDITORS: lambda path, follow: shadow.to_write(path, follow=follow),
        (*_OF_LINKS, *_MAKERS): lambda path, _: shadow.to_write(path, follow=False),
        ("chdir",): lambda path, _: shadow.to_enter(path),
    }
    for names, place in places.items():
        for real in filter(None, (getattr(posix, name, None) for name in names)):
            functions[real] = functools.partial(_at, real, place)
    replace_everywhere(functions)
    if "shutil" in sys.modules:  # it has chosen to work with descriptors, which name no path
        importlib.reload(sys.modules["shutil"])
    sys.addaudithook(calls.audit)


def _at(real: Function, place: Callable[[Any, bool], Any], path: Any, *args: Any, **kw: Any) -> Any:
    if not is_path(path) or kw.get("dir_fd") is not None:
        return real(path, *args, **kw)
    return _call(real, path, place(path, kw.get("follow_symlinks", True)), *args, **kw)


def _call(real: Function, path: Any, place: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return real(place, *args, **kwargs)
    except OSError as error:
        error.filename = os.fspath(path)
        raise


class _Calls:
    """Each method has the arguments of the function that it stands in for."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow

    def open(self, real: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not is_path(file):
            return real(file, mode, *args, **kwargs)
        if set(mode).isdisjoint("wax+"):
            place = self._shadow.to_read(file)
        else:
            place = self._shadow.to_write(file, keep="w" not in mode)
        return _call(real, file, place, mode, *args, **kwargs)

    def os_open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None) -> int:
        if dir_fd is not None:
            return posix.open(path, flags, mode, dir_fd=dir_fd)
        if flags & _WRITING:
            place = self._shadow.to_write(path, keep=flags & (os.O_TRUNC | os.O_EXCL) != os.O_TRUNC)
        else:
            place = self._shadow.to_read(path)
        return _call(posix.open, path, place, flags, mode)

    def listdir(self, path: Any = None) -> list[Any]:
        if isinstance(path, int):
            return posix.listdir(path)
        path = os.fspath("." if path is None else path)
        names = _call(self._shadow.names_in, path, path)
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, path: Any = None) -> Any:
        path = "." if path is None else path
        if isinstance(path, int) or self._shadow.to_read(path) is path:
            return posix.scandir(path)
        return _Listing(_Entry(path, name) for name in self.listdir(path))

    def remove(self, real: Function, path: Any, *, dir_fd: Any = None) -> None:
        if dir_fd is not None:
            real(path, dir_fd=dir_fd)
        else:
            self._shadow.remove(path, is_folder=real is posix.rmdir)

    def rename(self, src: Any, dst: Any, **folders: Any) -> None:
        if any(folder is not None for folder in folders.values()):
            posix.rename(src, dst, **folders)
        else:
            self._shadow.rename(src, dst)

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, **folder: Any) -> None:
        make = functools.partial(posix.symlink, src)
        _at(make, lambda path, _: self._shadow.to_write(path, follow=False), dst, **folder)

    def link(self, src: Any, dst: Any, **_: Any) -> None:
        """Of a copy, or a write to the new name would reach the original."""
        posix.link(self._shadow.to_write(src), self._shadow.to_write(dst, follow=False))

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        positions = [0] if event == "open" and arguments[2] & _WRITING else _EVENTS.get(event, [])
        for path in filter(is_path, (arguments[position] for position in positions)):
            text = os.path.normpath(os.fsdecode(path))
            if not self._shadow.is_ours(text):
                raise PermissionError(13, "a replay cannot redirect this change", text)


class _Entry:
    """As `os.DirEntry`."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def _is(self, kind: Callable[[int], bool], follow: bool) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:
            return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Listing:
    """As what `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *error: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close
