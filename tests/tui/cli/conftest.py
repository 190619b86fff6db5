import pytest

from tests.support.processes import Workspace


@pytest.fixture
def work(tmp_path):
    return Workspace(tmp_path)
