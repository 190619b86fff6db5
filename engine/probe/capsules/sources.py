"""Tells whether the user's code has been edited since a capsule was written."""

import linecache
import math
import os
import sys
import zlib
from collections.abc import Iterable
from types import FrameType, ModuleType

from ...records.base import Place
from ..script.frames import is_user_file, user_frames
from ..script.variables import is_a

MAX_FILES = 1000

Site = tuple[int, str]  # the number and the text of a line


def checksums(frames: Iterable[FrameType], since: float = math.inf) -> dict[str, int | None]:
    """Of the user's modules, by name, so that the project may move. A file that has changed `since`
    is not the code that is running, and gets None. A script under `runpy` has only its frames."""
    loaded = [pair for pair in list(sys.modules.items()) if is_a(pair[1], ModuleType)]
    scopes = {name: object.__getattribute__(module, "__dict__") for name, module in loaded}
    scopes |= {str(frame.f_globals.get("__name__")): frame.f_globals for frame in frames}
    found: dict[str, int | None] = {}
    for name, scope in scopes.items():
        path = scope.get("__file__")
        if type(path) is str and path.endswith(".py") and is_user_file(path):
            if len(found) == MAX_FILES:
                break
            try:
                with os.fdopen(os.open(path, os.O_RDONLY), "rb") as file:
                    is_stale = os.fstat(file.fileno()).st_mtime > since
                    found[name] = None if is_stale else zlib.crc32(file.read())
            except OSError:
                continue
    return found


def is_edited(original: dict[str, int | None]) -> bool:
    return any(original.get(name, now) != now for name, now in checksums(user_frames()).items())


def site_at(place: Place) -> Site:
    return place.line, linecache.getline(place.file, place.line).strip()


def is_at(site: Site, place: Place, is_edited: bool) -> bool:
    """After an edit, a line is known by its text. If that is gone, any line will do."""
    if not is_edited:
        return site_at(place) == site
    lines = map(str.strip, linecache.getlines(place.file))
    return site_at(place)[1] == site[1] or site[1] not in lines
