"""Runs `tests/device` in a process of its own: a device must be added before the first backward."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import ROOT


@pytest.mark.skipif(not shutil.which("g++"), reason="the simulated accelerator needs g++")
def test_on_the_simulated_accelerator():
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # for ninja
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/device"],
        cwd=ROOT,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
