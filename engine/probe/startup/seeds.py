"""Seeds string hashes, Python, NumPy and torch, so that a run can be repeated.

A script that sets its own seeds overrides these. A freshly drawn seed leaves an unseeded script as
random as it was, provided that no two of its processes share one. So an interpreter gets either the
run's seed or one that is derived from it, and its rank is added to that.
"""

import functools
import os
import sys
from contextlib import suppress

from ..compat.imports import after_import

_SEEDERS = {"random": "seed", "numpy.random": "seed", "torch": "manual_seed"}
_NUMPY_SEEDS = 2**32
_FIRST_SPREAD_SEED = 2**31  # a launcher's seed is drawn from here on, and no two scripts share it
_CHILD_STRIDE = 1_000_003  # keeps the seeds of child processes clear of those of ranks
_MAX_TURNS_BYTES = 2**20  # some 100,000 interpreters; later ones get seeds that do not repeat
# Where there is no RANK. A batch job sets some of these to 0 for all of its processes.
_OTHER_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK")
_HASH_SEED = "PYTHONHASHSEED"
_BEFORE_RESTART = "_TORCH_TUI_HASH_SEED"  # the seed that was chosen; the hash seed is then ours
_PARENT = "_TORCH_TUI_PARENT"  # the seed and the pid of the nearest interpreter above


def seed_process(seed: int, launched: bool, folder: str) -> int:
    """`launched`: by `tui run -- COMMAND`. `folder` is the run's private one.

    Gives the --seed that repeats this script when it is run alone.
    """
    pid = os.getpid()
    has_hash_seed = _HASH_SEED in os.environ
    if chosen := os.environ.pop(_BEFORE_RESTART, None):
        os.environ.pop(_HASH_SEED, None)
    if "--multiprocessing-fork" in sys.orig_argv:
        own = int(os.environ.get(_PARENT, str(seed)).partition(" ")[0])
        if not has_hash_seed:  # siblings differ in the pipes that their command lines name
            _start_again(_child_seed(own, " ".join(sys.orig_argv[1:])), own)
        # Such a child learns its name late, when the script may have seeded the other two.
        after_import("torch", lambda: _seed_child(own, pid))
        return own
    if _script().startswith("from multiprocessing."):  # its fork server, and the like
        return seed
    own = int(chosen) if chosen else _choose(seed, launched, folder)
    if not has_hash_seed:
        _start_again(own + _rank(), own)
    if launched or own != seed:
        os.environ[_PARENT] = f"{own} {pid}"
    for name in _SEEDERS:
        after_import(name, functools.partial(_seed, name, own + _rank(), pid))
    return own


def _choose(seed: int, launched: bool, folder: str) -> int:
    """A script that is run directly keeps the seed, and so do its ranks. A launcher's scripts all
    keep one that the user has chosen, except for the further copies of a Python parent's worker."""
    place = f"{os.environ.get('RANK')} {_rank()}"
    script, parent = f"{place} {_script()}", os.environ.get(_PARENT)
    if not launched:
        keeps_it = _turn(folder, place) == 0
    elif seed < _FIRST_SPREAD_SEED:
        keeps_it = not parent or _turn(folder, f"{script} {parent}") == 0
    else:
        keeps_it = False
    if keeps_it:
        return seed
    return _digest(f"{script} {_turn(folder, script)} {seed}") % _FIRST_SPREAD_SEED


def _turn(folder: str, identity: str) -> int:
    """How many interpreters of this identity have asked before. Each adds a line to one file."""
    line = b"%08x\n" % _digest(identity)
    with suppress(OSError), open(os.path.join(folder, "turns"), "a+b", buffering=0) as file:
        if file.tell() > _MAX_TURNS_BYTES:
            return os.getpid()
        file.write(line)
        return os.pread(file.fileno(), file.tell(), 0).count(line) - 1
    return 0  # on another machine


def _digest(text: str) -> int:
    import zlib

    return zlib.crc32(os.fsencode(text))


def _script() -> str:
    """Its path, its module or its text. Its arguments are left out: they may hold the time."""
    return "".join(sys.orig_argv[-len(sys.argv) :][:1])


def _rank() -> int:
    names = ("RANK",) if os.environ.get("RANK", "").isdecimal() else _OTHER_RANKS
    given = (os.environ.get(name, "") for name in names)
    return next(filter(None, (int(text) for text in given if text.isdecimal())), 0)


def _start_again(hash_seed: int, chosen: int) -> None:
    """Python reads the variable only as it starts, and the parent was not allowed to see it.

    None of the script has run yet, and the process keeps its pid and its descriptors.
    """
    # A program that embeds Python, such as gdb, must not be replaced by one.
    if "python" in os.path.basename("".join(sys.orig_argv[:1])).lower():
        ours = {_HASH_SEED: str(hash_seed % _NUMPY_SEEDS), _BEFORE_RESTART: str(chosen)}
        with suppress(OSError):
            os.execve(sys.executable, sys.orig_argv, {**os.environ, **ours})


def _seed_child(seed: int, pid: int) -> None:
    import multiprocessing

    name = multiprocessing.current_process().name
    if name.startswith("SpawnProcess-"):  # numbered, so unique
        _seed("torch", _child_seed(seed, name), pid)


def _child_seed(seed: int, identity: str) -> int:
    return seed + _CHILD_STRIDE * _digest(f"{os.environ.get('RANK')} {identity}")


def _seed(name: str, seed: int, pid: int) -> None:
    seeder = getattr(sys.modules[name], _SEEDERS[name], None)
    if seeder and os.getpid() == pid:  # a forked child that imports it late stays random
        seeder(seed % (_NUMPY_SEEDS if name == "numpy.random" else 2**63))
