"""These need an NVIDIA GPU: `make test-gpu`. Each script has a process of its own, since an assert
on the device breaks every later call in a process."""

import re
import shutil

import pytest
import torch

from tests.support.processes import ROOT


def pytest_runtest_setup():
    if not torch.cuda.device_count():
        pytest.skip("no GPU")


@pytest.fixture
def ported(tmp_path):
    """Copies a script that was written for the CPU, with its lines where they were."""

    def port(script):
        source = script.read_text().replace('"cpu"', '"cuda"')
        source = re.sub(r"^(?=(import|from) torch)", "import on_gpu; ", source, count=1, flags=re.M)
        shutil.copy(ROOT / "tests/support/on_gpu.py", tmp_path)
        (tmp_path / script.name).write_text(source)
        return tmp_path / script.name

    return port
