import errno
import fcntl
import os
import shutil
from dataclasses import replace

import pytest

from engine.recording import (
    Recorder,
    Recording,
    RecordingError,
    RestartComparison,
    folders,
    repeat_verdict,
)
from tests.support.processes import wait_until
from tests.support.runs import START, run


def record(target=None, records=None, force=False, warn=pytest.fail):
    recorder = Recorder(target and str(target), force, warn)
    for item in records or run(3):
        recorder.feed(item)
    recorder.close()
    return recorder.path


def test_the_latest_run_is_found_wherever_it_was_recorded(tmp_path, state):
    default = record()
    assert default.parent == state and Recording().paths == [default]
    assert state.stat().st_mode & 0o077 == 0
    named = record(tmp_path / "new" / "mine.bin")
    assert Recording().paths == [named]
    named.unlink()
    assert Recording().paths == [default]


def test_a_folder_gets_a_new_file_for_each_run(tmp_path):
    paths = [record(f"{tmp_path}/runs/"), record(tmp_path / "runs")]
    assert sorted(paths) == sorted((tmp_path / "runs").iterdir())
    assert Recording(tmp_path / "runs").paths == paths[1:]
    paths[1].write_bytes(b"damaged")
    with pytest.raises(RecordingError, match="not a torch-tui recording"):
        Recording(tmp_path / "runs")


def test_a_named_file_is_replaced_only_with_force_and_only_once_the_run_starts(tmp_path):
    path = tmp_path / "a.tui"
    path.write_text("precious")
    with pytest.raises(RecordingError, match="--force"):
        Recorder(str(path), False, pytest.fail)
    Recorder(str(path), True, pytest.fail).close()
    assert path.read_text() == "precious"
    assert list(Recording(record(path, force=True)).records()) == list(run(3))


def test_an_impossible_place_is_refused_before_the_run(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RecordingError, match="is not a folder"):
        Recorder(f"{tmp_path}/file/a.tui", False, pytest.fail)


def test_an_unusable_state_folder_gives_one_warning(state):
    state.parent.touch()
    warnings = []
    assert record(warn=warnings.append) is None
    assert len(warnings) == 1 and "not recorded" in warnings[0]


def test_a_full_disk_gives_one_warning_and_a_recording_that_opens(monkeypatch):
    room, write = 20_000, os.write

    def write_until_full(fd, data):
        nonlocal room
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written = write(fd, data[:room])
        room -= written
        return written

    warnings = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_until_full)
        path = record(records=run(3_000, noisy=True), warn=warnings.append)
    assert len(warnings) == 1 and "No space left" in warnings[0]
    assert 50 < Recording(path).load().state().step < 3_000


def test_pruning_takes_the_oldest_and_spares_named_and_live_files(state, tmp_path, monkeypatch):
    live = Recorder(None, False, pytest.fail)
    live.feed(START)
    named = [record(state / "mine.tui"), record(f"{state}/"), record(tmp_path / "far.tui")]
    old = [record() for _ in range(4)]
    copy = shutil.copy(old[0], state / "keep.tui")
    for age, path in enumerate([live.path, *named, copy, *old]):
        os.utime(path, (age, age))
    monkeypatch.setattr(folders, "STATE_BYTES", 2.8 * old[0].stat().st_size)
    newest = record()
    assert [path.exists() for path in old] == [False, False, False, True]
    assert all(path.exists() for path in [live.path, *named, copy, newest])
    live.close()


def test_where_there_are_no_locks_old_files_are_pruned_and_a_live_one_is_not(state, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr("engine.recording.recorder.HEARTBEAT_S", 0)
    live = Recorder(None, False, pytest.fail)
    live.feed(START)
    old = record()
    for path in (old, live.path):
        os.utime(path, (1, 1))
    wait_until(lambda: live.path.stat().st_mtime > 1)
    monkeypatch.setattr(folders, "STATE_FILES", 1)
    record()
    assert (old.exists(), live.path.exists()) == (False, True)
    live.close()


def test_a_batch_script_is_no_rank_but_a_task_of_srun_is(monkeypatch):
    for name, value in {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}.items():
        monkeypatch.setenv(name, value)
    assert folders.origin_here(prunable=False).world_size == 1
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert folders.origin_here(prunable=False).world_size == 4


def test_a_restart_is_compared_with_the_earlier_try_as_it_runs():
    earlier, live = record(records=run(20)), Recorder(None, False, pytest.fail)
    records = list(run(20, changes={7: {"loss": 3.0}}))
    for item in records[:13]:
        live.feed(item)
    found = RestartComparison(earlier, live.path).found
    wait_until(lambda: found.last_shared_step == 4)
    assert found.parting is None
    for item in records[13:]:
        live.feed(item)
    assert wait_until(lambda: found.parting).step == 7
    live.close()


def test_whether_a_rerun_repeated_its_losses(tmp_path):
    assert repeat_verdict(record(tmp_path / "first.tui", run(20))) is None
    other_seed = [replace(START, seed=8), *list(run(5, changes={0: {"loss": 3.0}}))[1:]]
    assert repeat_verdict(record(records=other_seed)) is None
    repeated = repeat_verdict(record(records=run(10, changes={2: {"grad_norm": 0.0}})))
    assert repeated == "the losses repeated those of the earlier run, through step 9"
    parted = repeat_verdict(record(records=run(10, changes={3: {"loss": 0.5}})))
    assert "did not repeat: at step 3 the earlier run had 0.25 and this one 0.5" in parted
