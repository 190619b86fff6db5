import pytest

from engine.history import series, timelines
from engine.recording import summaries, thinning, writer


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in ("RANK", "SLURM_PROCID"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "state" / "torch-tui"


@pytest.fixture
def miniature(monkeypatch):
    """Limits so small that a few thousand steps behave like millions."""
    monkeypatch.setattr(writer, "SEGMENT_ENTRIES", 64)
    monkeypatch.setattr(summaries, "FAN_OUT", 4)
    monkeypatch.setattr(series, "RECENT_POINTS", 32)
    monkeypatch.setattr(series, "OLD_BUCKETS", 64)
    monkeypatch.setattr(timelines, "MAX_ENTRIES", 64)


@pytest.fixture
def thinned(monkeypatch):
    monkeypatch.setattr(thinning, "ALLOWANCE_BYTES", 10_000)
