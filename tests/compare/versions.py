"""Runs cases under one version of `engine/`: its probe, its records and its rules."""

import functools
import gzip
import hashlib
import importlib.metadata
import io
import json
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.compare.cases import ROOT

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch-tui", "compare")
PARTS = ("engine", "tui", "tests/support")  # each version is run by its own test support


class Version:
    """A copy of its code, so that the working tree can be edited while it is compared."""

    def __init__(self, name):
        self._copy = tempfile.TemporaryDirectory()
        self._cache = None  # only a commit's results are kept
        if Path(name, "engine").is_dir():
            for part in PARTS:
                shutil.copytree(Path(name, part), Path(self._copy.name, part))
            return
        try:
            trees = [_git("rev-parse", "--verify", f"{name}:{part}") for part in PARTS]
        except subprocess.CalledProcessError:
            raise ValueError(f"{name} is neither a commit nor a folder with engine/") from None
        with tarfile.open(fileobj=io.BytesIO(_git("archive", name, *PARTS))) as archive:
            archive.extractall(self._copy.name, filter="data")
        torch = importlib.metadata.version("torch")
        code = hashlib.sha256(b"".join(trees)).hexdigest()
        self._cache = CACHE / f"{code}-torch{torch}-python{platform.python_version()}"

    def results(self, cases, jobs):
        """Yields each case's exit status and records, as plain data."""
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(jobs, spawn, _use_version, [self._copy.name]) as pool:
            yield from pool.map(functools.partial(_result, cache=self._cache), cases)


def _git(*args):
    return subprocess.run(["git", *args], cwd=ROOT, capture_output=True, check=True).stdout


def _use_version(folder):
    assert "engine" not in sys.modules
    sys.path.insert(0, folder)  # `tests` is a namespace package, so it follows


def _result(case, cache):
    if cache is None:
        return json.loads(_run(case))
    path = cache / f"{case.digest}.json.gz"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(gzip.compress(_run(case).encode()))
        partial.replace(path)
    return json.loads(gzip.decompress(path.read_bytes()))


def _run(case):
    """The result as JSON, without the paths that differ from one run or checkout to another."""
    from tui.reports.jsonl import plain

    run = _server().watched(case.folder / case.script, *case.args, flags=case.flags)
    records = [{"type": type(each).__name__.lower(), **plain(each)} for each in run.records]
    text = json.dumps({"exit status": run.returncode, "records": records}, default=bytes.hex)
    engine = Path(sys.modules["engine"].__file__).parent
    for folder in (run.folder, case.folder, engine.parent, sys.prefix):
        text = text.replace(f"{folder}/", "")
    return text


@functools.cache
def _server():
    from tests.support.forked import ForkServer  # it imports `engine`, which is chosen by now

    return ForkServer()
