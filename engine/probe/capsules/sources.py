"""Tells whether the user's code has been edited since a capsule was written."""

import linecache
import os
import sys
import zlib

from ..script.frames import is_user_file
from ..script.variables import attributes

MAX_FILES = 1000

Site = tuple[int, str]  # the number and the text of a line


def checksums(unchanged_since: float | None = None) -> dict[str, int | None]:
    """Of the user's modules, by name, so that the project may move. A file that has changed since
    that time is not the code that is running, and gets None."""
    found: dict[str, int | None] = {}
    for name, module in list(sys.modules.items()):
        path = attributes(module).get("__file__")
        if type(path) is str and path.endswith(".py") and is_user_file(path):
            if len(found) == MAX_FILES:
                break
            try:
                with os.fdopen(os.open(path, os.O_RDONLY), "rb") as file:
                    changed_at = os.fstat(file.fileno()).st_mtime
                    is_stale = unchanged_since is not None and changed_at > unchanged_since
                    found[name] = None if is_stale else zlib.crc32(file.read())
            except OSError:
                continue
    return found


def is_edited(original: dict[str, int | None]) -> bool:
    return any(original.get(name, now) != now for name, now in checksums().items())


def site_at(file: str, line: int) -> Site:
    return line, linecache.getline(file, line).strip()


def is_at(site: Site, file: str, line: int, is_edited: bool) -> bool:
    """After an edit, a line is known by its text. If that is gone, any line will do."""
    if not is_edited:
        return site_at(file, line) == site
    lines = map(str.strip, linecache.getlines(file))
    return site_at(file, line)[1] == site[1] or site[1] not in lines
