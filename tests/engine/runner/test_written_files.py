"""The files that a restart would put at risk."""

import os
from contextlib import nullcontext

import pytest

from engine.runner.written_files import WrittenFiles, written_between
from tests.support.processes import Workspace

SCRIPT = """
    import os, sys, tempfile
    from engine.probe.startup.writes import watch_writes

    watch_writes(sys.argv[1])
    import numpy, safetensors.numpy

    far = os.environ["FAR"]
    open(f"{far}/read.txt").read()
    open(f"{far}/log.csv", "a").write("1")
    open(f"{far}/part", "w").write("22")
    os.replace(f"{far}/part", f"{far}/moved.pt")
    os.makedirs(f"{far}/made", exist_ok=True)
    safetensors.numpy.save_file({"w": numpy.ones(1)}, f"{far}/w.safetensors")
    open(f"{far}/empty.lock", "w").close()
    tempfile.NamedTemporaryFile(dir=far).write(b"gone")
    for place in (f"{far}/made", f"{far}/named", "out", "__pycache__", "ours"):
        os.system(f"mkdir -p {place}; echo native > {place}/file")
    os.system(f"echo > edited.py; echo > {far}/someone_elses.txt")
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    work = Workspace(tmp_path / "project")
    work.write("data", "old.txt")
    work.write("data", "../far/read.txt")
    work.env["FAR"] = str(tmp_path / "far")
    monkeypatch.chdir(work.folder)
    return work


def test_what_a_script_wrote_is_found_wherever_and_however_it_wrote_it(project, tmp_path):
    written = WrittenFiles([f"--output={tmp_path}/far/named", "--lr", "1", ""])
    assert project.python(project.write(SCRIPT), written.log).stderr == b""
    assert [os.path.relpath(path, tmp_path) for path in written.find(["ours"])] == [
        *("far/w.safetensors", "far/made/file", "far/named/file", "project/out/file"),
        *("far/moved.pt", "far/log.csv"),
    ]
    written.close()
    assert not os.path.exists(written.log)


def test_a_file_that_goes_while_its_folder_is_searched_is_passed_over(project, monkeypatch):
    passing, scandir = project.folder / project.write("data", "checkpoint.part"), os.scandir

    def list_and_lose(folder):
        entries = list(scandir(folder))
        passing.unlink()
        return nullcontext(iter(entries))

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", list_and_lose)
        assert written_between(0.0, None, [], []) == [os.path.abspath("old.txt")]
