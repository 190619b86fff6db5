import gc
import sys

import pytest

from tests.support.forked import ForkServer
from tests.support.processes import Workspace
from tests.support.versions import lack


def pytest_runtest_setup(item):
    if reason := lack(item.nodeid):
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """The probe searches the collector's objects, of which imports alone make a million."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def work(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture(scope="session")
def forked():
    server = ForkServer()
    yield server
    server.close()
