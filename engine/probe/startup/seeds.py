"""Seeds Python, NumPy and torch as each is imported, so that a run can be repeated.

A script that sets its own seeds overrides these. A freshly drawn seed leaves an unseeded script as
random as it was, provided that no two of its processes share one.
"""

import functools
import os
import sys

from ..compat.imports import after_import

_SEEDERS = {"random": "seed", "numpy.random": "seed", "torch": "manual_seed"}
_NUMPY_SEEDS = 2**32
_CHILD_STRIDE = 1_000_003  # keeps the seeds of child processes clear of those of ranks


def seed_on_import(seed: int, runner_pid: int) -> None:
    pid = os.getpid()
    if os.getppid() == runner_pid or _launched_as_rank():
        seed += int(os.environ.get("RANK", "0")) if _launched_as_rank() else 0
        for name in _SEEDERS:
            after_import(name, functools.partial(_seed, name, seed, pid))
    elif "--multiprocessing-fork" in sys.orig_argv:
        # Such a child learns its name late, when the script may have seeded the other two.
        after_import("torch", lambda: _seed_child(seed, pid))


def _launched_as_rank() -> bool:
    """True for torchrun's own children, but not for theirs, which inherit `_TORCH_TUI_RANKED`."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or not os.environ.get("RANK", "").isdigit():
        return False
    return os.environ.setdefault("_TORCH_TUI_RANKED", str(os.getpid())) == str(os.getpid())


def _seed_child(seed: int, pid: int) -> None:
    import multiprocessing
    import zlib

    name = multiprocessing.current_process().name
    if name.startswith("SpawnProcess-"):  # numbered, so unique
        seed += _CHILD_STRIDE * zlib.crc32(f"{os.environ.get('RANK')} {name}".encode())
        _seed("torch", seed, pid)


def _seed(name: str, seed: int, pid: int) -> None:
    seeder = getattr(sys.modules[name], _SEEDERS[name], None)
    if seeder and os.getpid() == pid:  # a forked child that imports it late stays random
        seeder(seed % (_NUMPY_SEEDS if name == "numpy.random" else 2**63))
