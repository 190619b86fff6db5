"""The sink that records a live run. Whatever happens to the file, training goes on."""

import contextlib
import fcntl
import itertools
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..records.base import Record
from ..records.run import Finding, Paused, RunEnded, RunStarted
from .archive import FileArchive
from .file import HEARTBEAT_S, RecordingFile
from .folders import links_to, new_id, new_name, origin_here, prune, state_folder
from .format import RecordingError
from .writer import Writer

FLUSH_INTERVAL_S = 0.2  # the most that is lost if this process is killed


class Recorder:
    """`record` is as typed after --record. A bad one raises `RecordingError` before any change."""

    def __init__(self, record: str | None, force: bool, warn: Callable[[str], None]) -> None:
        self.id = new_id()  # the run's
        self.path: Path | None = None
        self.run_path: Path | None = None  # the folder, if other launchers write there too
        self.archive = FileArchive()
        self.failed = False
        self._warn = warn
        self._force = force
        self._named = record is not None
        self._target = state_folder() if record is None else Path(record).absolute()
        self._in_folder = record is None or record.endswith(os.sep) or os.path.isdir(record)
        if record is not None:
            self._check(record)
        self._fd: int | None = None
        self._writer: Writer | None = None
        self._size = 0
        self._touch_at = float("inf")
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def _check(self, record: str) -> None:
        target = self._target
        if not record:
            raise RecordingError("--record needs a file, or a folder that ends in /")
        if not self._in_folder and os.path.lexists(target):
            if not self._force:
                raise RecordingError(f"{record} already exists. Add --force to replace it.")
            if not os.path.isfile(target) and os.access(target, os.W_OK):
                return  # such as /dev/null
        folder = target if self._in_folder else target.parent
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not os.path.isdir(nearest):
            raise RecordingError(f"cannot record to {record}: {nearest} is not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise RecordingError(f"cannot record to {record}: {nearest} is not writable")

    def feed(self, record: Record) -> None:
        with self._lock:
            try:
                if isinstance(record, RunStarted) and not (self._writer or self._closed.is_set()):
                    self._begin(record)
                if self._writer:
                    self._writer.add(record)
                    if isinstance(record, RunStarted | Finding | Paused | RunEnded):
                        self._writer.flush()
            except OSError as error:
                self._give_up(error)

    def so_far(self) -> tuple[str, int] | None:
        """A file, and the size at which it holds every record up to now; None if there is none."""
        self._flush()
        with self._lock, contextlib.suppress(OSError):
            # It may have been deleted since, or replaced by another run's.
            if self.path and self._fd is not None and self.path.is_file():
                if os.path.samestat(self.path.stat(), os.fstat(self._fd)):
                    return str(self.path), self._size
        return None

    def close(self) -> None:
        self._flush()
        with self._lock:
            self._release()
        if self.path and not self._named:
            prune(self._target)

    def make_way(self) -> None:
        """Before a restart: renames a closed recording that the next one would replace."""
        if self.path and not self._in_folder and self.path.is_file():
            old = self.path.resolve()
            names = (old.with_stem(f"{old.stem}.try{number}") for number in itertools.count(1))
            links = links_to(old)
            self.path = old.rename(next(name for name in names if not os.path.lexists(name)))
            for link in links:
                with contextlib.suppress(OSError):
                    link.unlink()
                    link.symlink_to(self.path)
            self._warn(f"the earlier try's recording is now {self.path}")

    def _begin(self, run: RunStarted) -> None:
        origin = origin_here(prunable=not self._named)
        name = new_name(run.argv, origin, self.id)
        path = self._target / name if self._in_folder else self._target
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o777 if self._named else 0o700)
        prune(state_folder())
        if self._force and path.is_file():
            path.resolve().unlink()  # not truncated: someone may have it open
        exclusive = 0 if self._force else os.O_EXCL
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | exclusive, 0o666)
        try:
            if path.is_file():
                fcntl.flock(self._fd, fcntl.LOCK_EX)
        except OSError:  # some network file systems have no locks
            self._touch_at = 0.0
        self._writer = Writer(self._write, origin)
        self.path = path
        self.run_path = path.parent if origin.job and self._in_folder else path
        with contextlib.suppress(OSError, RecordingError):
            self.archive.files.append(RecordingFile(path))
            if self._named:  # so that its id, and a bare `tui open`, find it
                for earlier in links_to(path):
                    earlier.unlink()
                state_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
                (state_folder() / name).symlink_to(path)
        threading.Thread(target=self._flush_often, name="recorder", daemon=True).start()

    def _write(self, data: bytes) -> None:
        assert self._fd is not None
        view = memoryview(data)
        while view:
            view = view[os.write(self._fd, view) :]
        self._size += len(data)

    def _flush_often(self) -> None:
        while not self._closed.wait(FLUSH_INTERVAL_S):
            self._flush()
            if self.path and time.monotonic() > self._touch_at:
                self._touch_at = time.monotonic() + HEARTBEAT_S
                with contextlib.suppress(OSError):
                    os.utime(self.path)

    def _flush(self) -> None:
        with self._lock:
            try:
                if self._writer:
                    self._writer.flush()
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._release()
        self.failed = True
        if self.path:
            what = f"the recording {self.path} ends here"
        else:
            what = f"this run is not recorded, as {self._target} cannot be written"
        self._warn(f"{what}: {error.strerror or error}. Training goes on.")

    def _release(self) -> None:
        self._closed.set()
        fd, self._fd, self._writer = self._fd, None, None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)
