"""Has the kernel keep a command, and all that it starts, from changing any file.

It is run as `python -I -S guard.py SETTINGS COMMAND ...`, and becomes the command. So it imports
nothing of ours. `protection.py` chooses the way, and `probe/startup/protection` does the rest.
"""

import ctypes
import json
import os
import re
import shutil
import signal
import stat
import struct
import sys
import tempfile
from contextlib import suppress
from typing import Any

VARIABLE = "TORCH_TUI_PROTECTION"  # tells the script's processes what was done here
CANNOT_START = 126  # as a shell has it

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000  # flags of unshare(2)
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 32, 1 << 12, 1 << 14, 1 << 19  # of mount(2)
_KERNELS_OWN = ("/proc", "/sys", "/dev")
_SHARED_MEMORY = "/dev/shm"

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's, on every architecture
_WRITE_FILE, _MAKE_OR_REMOVE, _MOVE, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_NO_NEW_PRIVILEGES = 38

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: Any) -> int:
    words = [os.fsencode(a) if isinstance(a, str) else a for a in arguments]
    result = getattr(_libc, name)(*(ctypes.c_long(w) if type(w) is int else w for w in words))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


class _Overlays:
    """Builds a copy of the whole file tree, in which every change lands in the scratch folder."""

    def __init__(self, scratch: str, needed: list[str]) -> None:
        """`needed` are folders in which the script is likely to write."""
        self._scratch = scratch
        self._needed = {path: os.stat(path) for path in needed}  # while we can see their owners
        self._root = os.path.join(scratch, "root")
        self._covered: list[str] = []
        self._privileged = _leave_the_shared_mounts()
        with open("/proc/self/mounts", "rb") as table:
            rows = [line.split() for line in table]
        self._mounts = {_unescaped(row[1]): row[2] for row in rows}

    def enter(self, shared: list[str], hidden: list[str]) -> None:
        """`shared` are the folders that stay as they are, to be written in."""
        for path, kind in self._mounts.items():
            if kind == b"autofs" and not path.startswith(("/proc/", "/boot", "/efi")):
                raise OSError(f"{path} is mounted on demand")
        cwd = os.getcwd()
        os.mkdir(self._root)
        self._mirror("/")
        for path in filter(os.path.isdir, _KERNELS_OWN):
            self._bind(path, _RECURSIVE)
        if os.path.isdir(_SHARED_MEMORY):  # a DataLoader's batches should stay in memory
            memory = tempfile.mkdtemp(dir=self._scratch)
            _call("mount", "tmpfs", memory, "tmpfs", 0, None)
            self._overlay(_SHARED_MEMORY, memory)
        for path in self._needed:
            self._check_writable(path)
        for path in shared:
            self._bind(path)
        for path in _bound_sockets():  # no connection passes through an overlay
            with suppress(OSError):
                self._bind(path)
        os.chroot(self._root)
        os.chdir(cwd)
        for path in filter(os.path.lexists, hidden):
            is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
            (shutil.rmtree if is_folder else os.unlink)(path)

    def _mirror(self, path: str) -> None:
        """What cannot be mirrored is left out, so nothing of the real tree is ever writable."""
        if path in _KERNELS_OWN:
            return
        beneath = [mount for mount in self._mounts if mount != path and _is_within(mount, path)]
        try:
            self._overlay(path, self._scratch)
            parts = [m for m in beneath if not any(_is_within(m, o) for o in beneath if o != m)]
        except OSError:
            if not beneath:
                self._bind(path)
                kept = os.statvfs(path).f_flag & 0b1110  # nosuid, nodev and noexec are locked
                _call(
                    "mount",
                    None,
                    self._root + path,
                    None,
                    _REMOUNT | _BIND | _READ_ONLY | kept,
                    None,
                )
                return
            parts = self._make_entries(path, beneath)  # only root may overlay a folder with mounts
        for part in parts:
            if os.path.exists(part) and os.path.exists(self._root + part):
                self._mirror(part)

    def _make_entries(self, folder: str, mounts: list[str]) -> list[str]:
        """Returns the paths of those on which something is still to be mounted."""
        known = [path for path in (*mounts, *self._needed) if _is_within(path, folder)]
        names = {os.path.relpath(path, folder).split("/")[0] for path in known} - {"."}
        with suppress(OSError):  # it may be open for passing through, but not for listing
            names.update(os.listdir(folder))
        parts = []
        for path in (os.path.join(folder, name) for name in names):
            if os.path.islink(path):
                os.symlink(os.readlink(path), self._root + path)
                continue
            if os.path.isdir(path):
                os.mkdir(self._root + path)
            else:
                open(self._root + path, "x").close()
            parts.append(path)
        return parts

    def _overlay(self, path: str, store: str) -> None:
        os.chdir(path)  # its name may hold a comma or a colon
        upper, work = tempfile.mkdtemp(dir=store), tempfile.mkdtemp(dir=store)
        options = f"lowerdir=.,upperdir={upper},workdir={work},"
        options += "redirect_dir=on" if self._privileged else "userxattr"
        if not self._privileged:  # the overlay could not copy up a folder of another owner
            for folder in self._needed:
                if _is_within(folder, path):
                    os.makedirs(os.path.join(upper, os.path.relpath(folder, path)), exist_ok=True)
        os.chmod(upper, os.stat(path).st_mode | 0o700)
        _call("mount", "overlay", self._root + path, "overlay", 0, options)
        self._covered.append(path)

    def _check_writable(self, folder: str) -> None:
        mount = max((m for m in self._mounts if _is_within(folder, m)), key=len, default="/")
        if not any(_is_within(folder, path) and _is_within(path, mount) for path in self._covered):
            raise OSError(f"{folder} cannot be overlaid")
        info = self._needed[folder]
        is_ours = (info.st_uid, info.st_gid) == (os.getuid(), os.getgid())
        if not (self._privileged or is_ours or info.st_mode & stat.S_ISVTX):
            raise OSError(
                f"an overlay cannot change the files of another owner or group, in {folder}"
            )

    def _bind(self, path: str, flags: int = 0) -> None:
        _call("mount", path, self._root + path, None, _BIND | flags, None)


def _leave_the_shared_mounts() -> bool:
    """From now on, what we mount is seen by us alone. Returns whether we could as we were."""
    user, group = os.getuid(), os.getgid()
    try:
        _call("unshare", _NEW_MOUNTS)
        with open("/proc/self/uid_map") as users:
            privileged = users.read().split()[2] == str(2**32 - 1)
    except OSError:
        privileged = False
        _call("unshare", _NEW_USERS | _NEW_MOUNTS)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _call("mount", None, "/", None, _RECURSIVE | _SLAVE, None)
    return privileged


def _unescaped(path: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), path))


def _bound_sockets() -> set[str]:
    """Such as those of the user database, and of the GPU's daemons."""
    with suppress(OSError), open("/proc/net/unix", "rb") as table:
        paths = {os.fsdecode(line.split(None, 7)[-1].rstrip(b"\n")) for line in table}
        return {os.path.realpath(p) for p in paths if p.startswith("/") and _is_socket(p)}
    return set()


def _is_socket(path: str) -> bool:
    return os.path.exists(path) and stat.S_ISSOCK(os.stat(path).st_mode)


def _landlock(writable: list[str]) -> None:
    version = _call("syscall", _CREATE_RULESET, None, 0, 1)
    contents = _WRITE_FILE | _TRUNCATE * (version >= 3)
    changes = contents | _MAKE_OR_REMOVE | _MOVE * (version >= 2)
    rules = _call("syscall", _CREATE_RULESET, struct.pack("Q", changes), 8, 0)
    allowed = dict.fromkeys(_KERNELS_OWN, contents) | dict.fromkeys(
        [*writable, _SHARED_MEMORY], changes
    )
    for path in filter(os.path.isdir, allowed):
        rule = struct.pack("=Qi", allowed[path], os.open(path, os.O_PATH))
        _call("syscall", _ADD_RULE, rules, 1, rule, 0)
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, rules, 0)


def _macos_sandbox(writable: list[str]) -> None:
    caches = os.confstr(65538)  # _CS_DARWIN_USER_CACHE_DIR, where Metal keeps its compiled kernels
    paths = [os.path.realpath(path) for path in (*writable, "/dev", caches) if path]
    allowed = " ".join(f"(subpath {json.dumps(path, ensure_ascii=False)})" for path in paths)
    profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {allowed})"
    _call("sandbox_init", profile, 0, ctypes.byref(ctypes.c_char_p()))


def _enter(settings: dict[str, Any]) -> None:
    scratch = tempfile.mkdtemp(prefix="", dir=settings["scratch"])  # a restart begins afresh
    socket = json.loads(os.environ.get("TORCH_TUI_SETTINGS", "{}")).get("socket")
    shared = [scratch, *([os.path.realpath(os.path.dirname(socket))] if socket else [])]
    os.environ[VARIABLE] = json.dumps({**settings, "scratch": scratch, "shared": shared})
    if settings["way"] == "overlay":
        _Overlays(scratch, settings["needed"]).enter(shared[1:], settings["hidden"])
        return
    # Compilers and other native code write there, where Python cannot redirect them.
    for name in ("TMPDIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[name] = tempfile.mkdtemp(prefix="", dir=scratch)
    if settings["way"] == "read-only":
        (_macos_sandbox if sys.platform == "darwin" else _landlock)(shared)


def main(settings: str, *command: str) -> None:
    try:
        _enter(json.loads(settings))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignored them as it started
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)
    except (OSError, AttributeError) as error:  # the C library may lack a function
        print(f"tui: cannot start {command[0]} with your files protected: {error}", file=sys.stderr)
        sys.exit(CANNOT_START)


if __name__ == "__main__":
    main(*sys.argv[1:])
