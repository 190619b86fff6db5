"""Where recordings live: their names, the default folder and its pruning, and a job's files."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from .file import SILENCE_S, RecordingFile, this_host
from .format import SUFFIX, Origin, RecordingError

STATE_BYTES = 2 * 2**30
STATE_FILES = 500
CAPSULE_BYTES = 8 * 2**30
ORPHAN_S = 24 * 3600.0  # how long capsules outlast their recording, which may only have moved
CARD_SUFFIX = ".json"
MIN_ID_CHARACTERS = 3
JOB_GAP_S = 60.0  # launchers of one job overlap in time, give or take their clocks
_OUR_NAME = re.compile(r"\d{8}-\d{6}-.*-([0-9a-f]{6})" + re.escape(SUFFIX))
# For each launcher: its variables for the rank, the number of ranks, and the job.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID")),
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun's tasks have this count.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)


def state_folder() -> Path:
    base = os.environ.get("XDG_STATE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.local/state"), "torch-tui")


def cards_folder() -> Path:
    return state_folder() / "runs"


def card_path(run_id: str) -> Path:
    return cards_folder() / f"{run_id}{CARD_SUFFIX}"


def capsule_folder(run_id: str) -> Path:
    """Never beside a recording, which is meant to be passed on."""
    return state_folder() / "capsules" / run_id


def new_id() -> str:
    while os.path.lexists(card_path(run_id := os.urandom(3).hex())):
        pass
    return run_id


def recordings_by_id() -> dict[str, Path]:
    """Those in the state folder, and those that it links to."""
    return {
        name[1]: Path(os.path.realpath(path)) if os.path.islink(path) else path
        for path in listing(state_folder())
        if (name := _OUR_NAME.fullmatch(path.name)) and os.path.isfile(path)
    }


def matching_id(text: str, ids: Iterable[str]) -> str | None:
    """The one id that begins with `text`."""
    found = [one for one in ids if one.startswith(text)] if len(text) >= MIN_ID_CHARACTERS else []
    if len(found) > 1:
        raise RecordingError(f"{text} begins several ids: {', '.join(sorted(found))}")
    return found[0] if found else None


def run_with_id(text: str) -> list[Path] | None:
    """Its files, with those of the job's other launchers."""
    recordings = recordings_by_id()
    if not (run_id := matching_id(text, recordings)):
        return None
    path = recordings[run_id]
    runs = runs_in(path.parent) if RecordingFile(path).origin.job else []
    return next((run for run in runs if path in run), [path])


def links_to(recording: Path) -> list[Path]:
    target = os.path.realpath(recording)
    ours = (path for path in listing(state_folder()) if _OUR_NAME.fullmatch(path.name))
    return [path for path in ours if os.path.islink(path) and os.path.realpath(path) == target]


def origin_here(prunable: bool) -> Origin:
    job, rank, world_size = "", 0, 1
    for rank_name, size_name, job_names in _LAUNCHERS:
        given = [os.environ.get(name, "") for name in (rank_name, size_name)]
        if all(text.isdecimal() and len(text) < 10 for text in given) and int(given[1]) > 1:
            rank, world_size = map(int, given)
            job = ascii([world_size, *(os.environ.get(name, "") for name in job_names)])
            break
    return Origin(
        created_at=time.time(),
        host=this_host(),
        prunable=prunable,
        job=job,
        rank=rank,
        world_size=world_size,
    )


def new_name(argv: list[str], origin: Origin, run_id: str) -> str:
    """Such as 20250131-142501-train-rank1-9f03ac.tui."""
    script = argv[1] if argv[:1] == ["-m"] and argv[1:] else Path(argv[0] if argv else "run").stem
    parts = [
        time.strftime("%Y%m%d-%H%M%S", time.localtime(origin.created_at)),
        re.sub(r"[^\w.]+", "_", script)[:40],
        *([f"rank{origin.rank}"] if origin.job else []),
        run_id,
    ]
    return "-".join(parts) + SUFFIX


def prune(folder: Path) -> None:
    """Deletes the oldest recordings that we named ourselves and that nobody is writing."""
    found = []
    for path in listing(folder):
        with contextlib.suppress(OSError):  # another run may be pruning too
            if _OUR_NAME.fullmatch(path.name):
                info = path.lstat()
                found.append((info.st_mtime, info.st_size, path))
    total_bytes = 0
    for count, (_, size, path) in enumerate(sorted(found, reverse=True)):
        total_bytes += size
        if count and (total_bytes > STATE_BYTES or count >= STATE_FILES):
            with contextlib.suppress(OSError, RecordingError):
                if path.is_symlink() or size == 0 or _prunable(RecordingFile(path)):
                    path.unlink()
                    total_bytes -= size
    _prune_cards_and_capsules()


def _prune_cards_and_capsules() -> None:
    recorded = recordings_by_id()
    capsules = listing(capsule_folder(""), suffix="")
    total_bytes = 0
    for count, folder in enumerate(sorted(capsules, key=_age_s)):
        with contextlib.suppress(OSError):
            size = sum(path.lstat().st_size for path in folder.iterdir())
            idle_s = min(_age_s(folder), _age_s(card_path(folder.name)))
            is_orphan = folder.name not in recorded and idle_s > ORPHAN_S
            if is_orphan or (count and total_bytes + size > CAPSULE_BYTES and idle_s > SILENCE_S):
                shutil.rmtree(folder)
            else:
                total_bytes += size
    for card in listing(cards_folder(), CARD_SUFFIX):
        if card.stem not in recorded and _age_s(card) > SILENCE_S:
            with contextlib.suppress(OSError):
                card.unlink()


def _age_s(path: Path) -> float:
    try:
        return time.time() - path.lstat().st_mtime
    except OSError:
        return float("inf")


def _prunable(file: RecordingFile) -> bool:
    return file.origin.prunable and not file.being_written()


def listing(folder: Path, suffix: str = SUFFIX) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if path.suffix == suffix]
    except OSError:
        return []


def recordings_in(folder: Path, *, strict: bool = False) -> list[tuple[Origin, float, Path]]:
    """With the time of their last change, the oldest first. Links are followed.

    Unreadable files are passed over, unless `strict` and nothing readable is newer.
    """
    found = []
    failure: tuple[float, RecordingError] | None = None
    for path in listing(folder):
        with contextlib.suppress(OSError):
            info = path.stat()
            try:
                file = RecordingFile(path.resolve() if path.is_symlink() else path)
                found.append((file.origin, info.st_mtime, file.path))
            except RecordingError as error:
                if info.st_size and (failure is None or info.st_mtime > failure[0]):
                    failure = info.st_mtime, error
    if strict and failure and all(origin.created_at <= failure[0] for origin, _, _ in found):
        raise failure[1]
    return sorted(dict.fromkeys(found), key=lambda item: item[0].created_at)


def runs_in(folder: Path, *, strict: bool = False) -> list[list[Path]]:
    """The files of each run, by rank. The run that was the last to start a file comes last."""
    runs: list[dict[int, Path]] = []
    jobs: dict[str, tuple[dict[int, Path], float]] = {}
    for origin, modified_at, path in recordings_in(folder, strict=strict):
        run, active_at = jobs.get(origin.job, ({}, 0.0))
        late = origin.created_at > active_at + JOB_GAP_S
        if not origin.job or origin.rank in run or (late and not _in_progress(run)):
            run = {}
        elif run:
            runs.remove(run)
        run[origin.rank] = path
        runs.append(run)
        jobs[origin.job] = run, max(active_at, modified_at)
    return [[run[rank] for rank in sorted(run)] for run in runs]


def _in_progress(run: dict[int, Path]) -> bool:
    with contextlib.suppress(RecordingError):
        return any(RecordingFile(path).being_written() for path in run.values())
    return False
