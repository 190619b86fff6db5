"""Tells whether anything in a folder has changed."""


def snapshot(folder, but=()):
    """The bytes, times and mode of all that is under it, except under the names in `but`."""
    found = {}
    for path in folder.rglob("*"):
        if set(but).isdisjoint(path.relative_to(folder).parts):
            info = path.lstat()
            contents = path.is_file() and path.read_bytes()
            found[path] = contents, info.st_mtime_ns, info.st_ctime_ns, info.st_mode
    return found
