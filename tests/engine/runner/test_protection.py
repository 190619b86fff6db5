"""A replayed script works as usual, and leaves no trace: in each way that this system has."""

import http.server
import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import threading
from contextlib import closing

import pytest

from engine.runner.plan import RunPlan
from engine.runner.protection import WAYS, Protection
from tests.support.files import snapshot
from tests.support.processes import thorough

PRELUDE = """
import atexit, glob, io, os, shutil, sqlite3, subprocess, sys, tempfile
from pathlib import Path
def tree(top):
    paths = sorted(Path(top).rglob("*"))
    return [(str(p), p.is_symlink(), p.is_file() and p.read_text()) for p in paths]
"""
# Each prints what it sees, which must be what it sees unprotected.
SCRIPTS = {
    "writes": """
        with open("out/log.txt", "a") as log: log.write("more")
        Path("out/deep/old.txt").write_text("new"); Path("out/new.txt").touch()
        with open("data.txt", "r+") as file: file.write("D")
        os.truncate("out/link", 3); os.chmod("data.txt", 0o600); os.utime("data.txt", (5, 5))
        for mode in "xr":
            try: open("data.txt" if mode == "x" else "absent/x", mode)
            except OSError as error: print(error)
        print(os.stat("data.txt").st_mode, os.path.getmtime("data.txt"), tree("."))
        atexit.register(Path("out/log.txt").unlink)
    """,
    "clears": """
        try: os.rmdir("out")
        except OSError as error: print(error.errno)
        shutil.rmtree("out"); print(os.path.exists("out/deep"), glob.glob("o*"))
        os.makedirs("out/deep"); print(tree("out"), sorted(os.listdir()))
        os.chdir("out/deep"); open("here", "w").write("x"); print(os.getcwd()[-9:], tree("../.."))
    """,
    "moves": """
        os.rename("out", "out.old"); os.mkdir("out"); shutil.copytree("out.old/deep", "out/copy")
        with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file: file.write("t")
        os.replace(file.name, "data.txt"); os.symlink(os.path.abspath("out.old/log.txt"), "last")
        open("last", "a").write("!"); os.link("out.old/deep/old.txt", "hard"); open("hard", "w")
        shutil.move("out.old/deep", "out"); print(tree("."))
    """,
    "commands": """
        print(os.system("rm -rf out/deep/* 2>/dev/null && mkdir -p out/a/b; touch out/a/t"))
        subprocess.run(["cp", "-r", "out/a", "data.txt", "out/deep"], check=True)
        subprocess.check_call("mv data.txt out/moved", shell=True)
        print(subprocess.run(["rm", "absent"]).returncode, subprocess.check_output(["echo", "a"]))
        subprocess.run([sys.executable, "-c", "open('log.txt', 'w').write('child')"], cwd="out")
        print(tree("."))
    """,
    "workers": """
        import multiprocessing as mp
        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                worker = mp.get_context(method).Process(target=os.mkdir, args=[f"out/{method}"])
                worker.start(); worker.join()
            with mp.Manager() as manager: print(manager.list([1])[0], tree("out"))
    """,
    "database": """
        for name in ("../db/runs.db", "file:../db/runs.db?mode=rw"):
            with sqlite3.connect(name, uri=True) as db: db.execute("insert into t values (2)")
        print(db.execute("select * from t").fetchall())
    """,
}
QUICK = ("writes", "clears", "moves", "commands")


@pytest.fixture
def home(tmp_path):
    """A user's folders. The script runs in `work`."""
    for name in ("data.txt", "out/log.txt", "out/deep/old.txt"):
        (path := tmp_path / "home/work" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"was {name}")
    (tmp_path / "home/work/out/link").symlink_to("log.txt")
    (tmp_path / "home/db").mkdir()
    with closing(sqlite3.connect(tmp_path / "home/db/runs.db")) as db:
        db.executescript("create table t (x); insert into t values (1);")
    return tmp_path / "home"


def run(home, source, way, launcher=None, **options):
    """Unprotected if `way` is None. Otherwise it checks that no file has changed."""
    script = home.with_name("script.py")
    script.write_text(PRELUDE + textwrap.dedent(source))
    (private := home.with_name("private")).mkdir(exist_ok=True)
    before = snapshot(home)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home / "work")
        with closing(Protection([], [way, "python"] if way else ["python"])) as protection:
            if way and protection.way != way:
                pytest.skip(f"this system has no {way}")
            wrapper = protection.wrapper(**options) if way else ()
            plan = RunPlan(
                argv=[str(script)], seed=0, replay="x", wrapper=wrapper, launcher=launcher
            )
            environment = plan.environment(str(private / "socket"), None)
            done = subprocess.run(
                plan.command_line(), env=environment, capture_output=True, text=True
            )
    assert not way or snapshot(home) == before
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", [name if name in QUICK else thorough(name) for name in SCRIPTS])
def test_a_script_sees_its_own_changes_and_nobody_else_does(home, name):
    shutil.copytree(home, twin := home.with_name("twin"), symlinks=True)
    expected = run(twin, SCRIPTS[name], None)
    with closing(Protection([])) as protection:
        ways = WAYS[WAYS.index(protection.way) :]
    assert [run(home, SCRIPTS[name], way) for way in ways] == [expected] * len(ways)


def test_a_shell_launcher_works_under_the_overlay(home):
    code = "set -e; rm -r out; mkdir out; echo new > out/log.txt; echo x >> data.txt; cat out/*"
    assert run(home, "", "overlay", ["sh", "-c", code]) == "new\n"


@pytest.mark.parametrize("way", ["overlay", "read-only"])
def test_the_kernel_stops_what_python_cannot_see(home, way):
    source = """
        import ctypes
        ctypes.CDLL(None).unlink(b"data.txt")
        os.system("echo x > out/log.txt; find out -delete")
    """
    run(home, source, way)


def test_with_no_kernel_guard_what_cannot_be_redirected_is_refused(home):
    source = """
        print(os.system("echo x > out/log.txt") != 0)
        for attempt in (
            lambda: subprocess.run(["find", "out", "-delete"]),
            lambda: subprocess.run([sys.executable, "-I", "-c", "open('data.txt', 'w')"]),
            lambda: subprocess.run([sys.executable, "-X", "dev", "-RI", "-c", "open('new', 'w')"]),
            lambda: os.execv("/bin/rm", ["rm", "data.txt"]),
            lambda: io.FileIO("data.txt", "w"),
            lambda: os.unlink("data.txt", dir_fd=os.open(".", os.O_RDONLY)),
        ):
            try: attempt()
            except PermissionError: print("refused")
    """
    assert run(home, source, "python").split() == ["True", *["refused"] * 6]


@pytest.mark.parametrize("way", [thorough("overlay"), "python"])
def test_hidden_paths_are_not_there_and_can_be_made_again(home, way):
    source = "os.mkdir('out'); print(tree('.'))"
    hidden = [str(home / "work" / name) for name in ("out", "data.txt")]
    assert run(home, source, way, hidden=hidden) == "[('out', False, False)]\n"


@pytest.mark.thorough
@pytest.mark.parametrize("way", WAYS)
def test_torch_and_safetensors_write_and_read_back(home, way):
    source = """
        import torch
        from safetensors.torch import load_file, save_file
        from torch.utils.tensorboard import SummaryWriter
        torch.save(torch.ones(2), "data.txt"); save_file({"w": torch.ones(3)}, "out/log.txt")
        torch.jit.script(torch.nn.ReLU()).save("out/deep/old.txt")
        torch.jit.load("out/deep/old.txt")
        with SummaryWriter("out/deep") as writer: writer.add_scalar("x", 1)
        loaded = sum(torch.utils.data.DataLoader(torch.ones(4), num_workers=2))
        print(len(torch.load("data.txt", mmap=True)), len(load_file("out/log.txt")["w"]), end=" ")
        print(int(loaded))
    """
    assert run(home, source, way) == "2 3 4\n"


@pytest.fixture
def server():
    """Its `requests` are the methods and paths that reached it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            mock.requests.append((self.command, self.path))
            self.send_response(200)
            self.end_headers()

        do_GET = do_POST = do_PUT = answer

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.requests, mock.url = [], f"http://127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


@pytest.mark.parametrize("uploads", [False, thorough(True)])
def test_a_script_may_download_but_not_upload(home, server, uploads):
    source = f"""
        from urllib.request import urlopen
        urlopen("{server.url}/data")
        try: urlopen("{server.url}/runs", b"")
        except OSError: pass
    """
    run(home, source, "python", uploads=uploads)
    assert server.requests == [("GET", "/data"), ("POST", "/runs")][: 1 + uploads]


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["overlay", "python"])
def test_trackers_work_and_reach_nobody(home, server, way):
    source = f"""
        url = "{server.url}"
        os.environ.update(WANDB_MODE="online", WANDB_BASE_URL=url, HF_ENDPOINT=url)
        import huggingface_hub as hub, mlflow, wandb
        wandb.login(key="a" * 40)
        with wandb.init(mode="online", config={{"lr": 3}}, settings={{"mode": "online"}}) as run:
            wandb.log({{"loss": 1}}); print(run.config.lr)
        mlflow.set_tracking_uri(url); mlflow.set_experiment("e")
        with mlflow.start_run() as run:
            mlflow.log_metric("loss", 2); mlflow.log_artifact("data.txt")
        print(mlflow.MlflowClient(url).get_run(run.info.run_id).data.metrics)
        name = hub.create_repo("me/model").repo_id
        push = hub.HfApi().upload_folder(repo_id=name, folder_path="out", run_as_future=True)
        print(name, push.done())
    """
    assert run(home, source, way, uploads=True) == "3\n{'loss': 2.0}\nme/model True\n"
    assert server.requests == []


def test_the_scratch_folder_goes_with_all_that_was_written(home, monkeypatch):
    monkeypatch.chdir(home)
    protection = Protection([])
    code = "import json, os; print(json.loads(os.environ['TORCH_TUI_PROTECTION'])['scratch'])"
    scratch = subprocess.check_output([*protection.wrapper(), sys.executable, "-c", code]).strip()
    assert os.path.isdir(scratch)
    protection.close()
    assert not os.path.exists(os.path.dirname(scratch))
