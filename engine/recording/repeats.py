"""Whether a rerun, such as one with --trace-step, was the same run as the one it repeats."""

import contextlib
import threading
from pathlib import Path

from ..records.run import RunStarted
from .comparison import Comparison
from .file import Cursor, RecordingFile
from .folders import recordings_in, state_folder
from .format import RecordingError
from .reader import Recording


class RestartComparison:
    """Compares a restarted run's losses with those of the try before it, as they are recorded."""

    def __init__(self, earlier: Path, restarted: Path) -> None:
        self._restarted = Recording(restarted)
        self.found = Comparison(
            Recording(earlier).records(), self._restarted.records(follow=True), losses_only=True
        )
        threading.Thread(target=self._read, name="comparison", daemon=True).start()

    def close(self) -> None:
        self._restarted.stop.set()

    def _read(self) -> None:
        with contextlib.suppress(RecordingError):
            self.found.read()


def repeat_verdict(path: Path) -> str | None:
    """A sentence for the user. None if no earlier recording has the same arguments and seed."""
    try:
        earlier = _earlier_run(RecordingFile(path))
        if earlier is None:
            return None
        found = Comparison(
            Recording(earlier).records(), Recording(path).records(), losses_only=True
        ).read()
    except RecordingError:
        return None
    if found.parting:
        _, before, now, *_ = found.parting.differences[0]
        return (
            f"the losses did not repeat: at step {found.parting.step} the earlier run had"
            f" {_shown(before)} and this one {_shown(now)}, so this run may not show the same fault"
        )
    if found.last_shared_step is None:
        return None
    return f"the losses repeated those of the earlier run, through step {found.last_shared_step}"


def _shown(loss: float | None) -> str:
    return "none" if loss is None else f"{loss:.7g}"


def _earlier_run(file: RecordingFile) -> Path | None:
    ours = _identity(file)
    candidates = recordings_in(state_folder()) + recordings_in(file.path.parent)
    for origin, _, path in sorted(candidates, key=lambda item: -item[0].created_at):
        if ours and origin.created_at < file.origin.created_at:
            with contextlib.suppress(RecordingError):
                if _identity(RecordingFile(path)) == ours:
                    return path
    return None


def _identity(file: RecordingFile) -> tuple[object, ...] | None:
    entry = next(Cursor(file).entries(), None)
    run = file.decode(entry) if entry else None
    return (run.argv, run.cwd, run.seed, file.origin.rank) if isinstance(run, RunStarted) else None
