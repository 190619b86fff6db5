"""Seeds string hashes, Python, NumPy and torch, so that a run can be repeated.

A script that sets its own seeds overrides these. A freshly drawn seed leaves an unseeded script as
random as it was, provided that no two of its processes share one.
"""

import functools
import os
import sys
from contextlib import suppress

from ..compat.imports import after_import

_SEEDERS = {"random": "seed", "numpy.random": "seed", "torch": "manual_seed"}
_NUMPY_SEEDS = 2**32
_CHILD_STRIDE = 1_000_003  # keeps the seeds of child processes clear of those of ranks
_HASH_SEED = "PYTHONHASHSEED"
_HASH_SEED_IS_OURS = "_TORCH_TUI_HASH_SEED"


def seed_process(seed: int, runner_pid: int) -> None:
    pid = os.getpid()
    has_hash_seed = _HASH_SEED in os.environ
    if os.environ.pop(_HASH_SEED_IS_OURS, None):
        os.environ.pop(_HASH_SEED, None)
    if os.getppid() == runner_pid or _launched_as_rank():
        seed += int(os.environ.get("RANK", "0")) if _launched_as_rank() else 0
        if not has_hash_seed:
            _start_again(seed)
        for name in _SEEDERS:
            after_import(name, functools.partial(_seed, name, seed, pid))
    elif "--multiprocessing-fork" in sys.orig_argv:
        if not has_hash_seed:  # siblings differ in the pipes that their command lines name
            _start_again(_child_seed(seed, " ".join(sys.orig_argv[1:])))
        # Such a child learns its name late, when the script may have seeded the other two.
        after_import("torch", lambda: _seed_child(seed, pid))


def _start_again(hash_seed: int) -> None:
    """Python reads the variable only as it starts, and the parent was not allowed to see it.

    None of the script has run yet, and the process keeps its pid and its descriptors.
    """
    ours = {_HASH_SEED: str(hash_seed % _NUMPY_SEEDS), _HASH_SEED_IS_OURS: "1"}
    with suppress(OSError):
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **ours})


def _launched_as_rank() -> bool:
    """True for torchrun's own children, but not for theirs, which inherit `_TORCH_TUI_RANKED`."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or not os.environ.get("RANK", "").isdigit():
        return False
    return os.environ.setdefault("_TORCH_TUI_RANKED", str(os.getpid())) == str(os.getpid())


def _seed_child(seed: int, pid: int) -> None:
    import multiprocessing

    name = multiprocessing.current_process().name
    if name.startswith("SpawnProcess-"):  # numbered, so unique
        _seed("torch", _child_seed(seed, name), pid)


def _child_seed(seed: int, identity: str) -> int:
    import zlib

    return seed + _CHILD_STRIDE * zlib.crc32(os.fsencode(f"{os.environ.get('RANK')} {identity}"))


def _seed(name: str, seed: int, pid: int) -> None:
    seeder = getattr(sys.modules[name], _SEEDERS[name], None)
    if seeder and os.getpid() == pid:  # a forked child that imports it late stays random
        seeder(seed % (_NUMPY_SEEDS if name == "numpy.random" else 2**63))
