"""`tui run -- COMMAND`: stages, seeds, stopping, and scripts that we cannot see."""

import json
import os
import shutil
import signal
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from engine.runner.plan import BOOT_FOLDER
from tests.support.processes import Workspace, finish, thorough

REPORT = ("--report", "report.json")
FAKE = """
    probe = FakeProbe()
    try:
        probe.train(int(sys.argv[1]))
        if "faulty" in sys.argv:
            probe.fail_comparison()
            probe.train(1)
    finally:
        print("finally")
"""
DRAWS = "import random; print(random.random(), hash('a'))"
TRAINING = """
    import sys, engine, torch
    model = torch.nn.Linear(4, 1).to(engine.device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(6):
        loss = model(torch.randn(8, 4)).square().mean()
        print(loss.item())
        optimizer.zero_grad()
        (loss.log() if step < 4 or "healthy" in sys.argv else (loss - 1e6).log()).backward()
        optimizer.step()
"""


@pytest.fixture
def shell(work):
    """Writes run.sh, in which `python` is ours."""
    work.env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), work.env["PATH"]])
    return lambda text: work.write(text, "run.sh")


def bare_environment(folder):
    """Its Python, and its empty site-packages."""
    venv.create(folder, symlinks=True)
    return str(folder / "bin" / "python"), next(folder.glob("lib/*/site-packages"))


def link_distribution(name, site):
    distribution = metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(distribution.locate_file(top))
    for needed in map(Requirement, distribution.requires or ()):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            link_distribution(needed.name, site)


def result(work, *words):
    done = work.tui("run", "--seed", "3", *REPORT, *words)
    report = work.report()
    del report["argv"], report["duration_s"]
    report.pop("capsules", None)
    for finding in report["findings"]:
        del finding["remedy"]  # it names the command
    return done.returncode, done.stdout, report


@pytest.fixture(scope="module")
def direct(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("direct"))
    work.write(TRAINING)
    work.env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), work.env["PATH"]])
    expected = result(work, "train.py")
    assert [(f["rule"], f["step"]) for f in expected[2]["findings"]] == [("non-finite", 4)]
    return work, expected


def test_a_shell_script_and_a_venv_with_only_torch_give_the_report_of_a_direct_run(direct):
    work, expected = direct
    python, site = bare_environment(work.folder / "venv")
    link_distribution("torch", site)
    assert not any(site.glob("numpy")) and not any(site.glob("msgspec"))
    work.write(f"python -c pass\n{python} train.py", "run.sh")
    assert result(work, "run.sh") == expected


@pytest.mark.thorough
def test_accelerate_gives_the_report_of_a_direct_run(direct):
    work, expected = direct
    assert result(work, "--", "accelerate", "launch", "--cpu", "train.py") == expected


@pytest.mark.thorough
def test_steps_are_limited_and_traced_by_the_runs_numbers(work, shell):
    work.write(TRAINING)
    script = shell("python train.py healthy\npython train.py\ntouch published")
    _, _, report = result(work, script, "--max-steps", "11", "--trace-step", "10")
    assert (report["status"], report["optimizer_steps"]) == ("stopped", 11)
    assert [(f["step"], f["script"]) for f in report["findings"]] == [(10, "train.py")]
    assert "--trace-step" not in str(report["unchecked"])
    assert not (work.folder / "published").exists()


def test_scripts_in_a_row_are_stages_whose_steps_run_on(work, shell):
    work.write_fake(FAKE)
    script = shell("python train.py 3 faulty\npython -c pass\npython train.py 2 faulty\nexit 0")
    done = work.tui("run", script, "--format", "jsonl", *REPORT)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(r["rank"], r["step"]) for r in rows if r["type"] == "step"] == [
        (0, step) for step in range(7)
    ]
    assert [(f["step"], f["ranks"], f["script"]) for f in work.report()["findings"]] == [
        (3, [], "train.py 3 faulty"),
        (6, [], "train.py 2 faulty"),
    ]
    assert (done.returncode, work.report()["optimizer_steps"]) == (1, 7)


def test_secrets_that_only_the_script_is_given_stay_out_of_what_we_write(work, shell):
    work.write_fake("FakeProbe().train(1); print(os.environ['HF_TOKEN'], sys.argv[2])")
    script = shell("HF_TOKEN=$(echo zq81-)kd72 python train.py --password $(echo open-)sesame")
    written = work.tui("run", script, "--format", "jsonl").stdout
    assert b"<redacted> <redacted>" in written and b"zq81" not in written
    assert b"sesame" not in written


@pytest.mark.thorough
def test_a_script_left_in_the_background_makes_the_verdict_incomplete(work, shell):
    work.write_fake("Path('began').touch(); FakeProbe().train_until('end')")
    script = shell("python train.py >log 2>&1 &\nuntil [ -e began ]; do sleep 0.05; done")
    done = work.tui("run", script)
    work.touch("end")
    assert done.returncode == 3 and b"train.py: it runs on in the background" in done.stderr


def test_a_crash_that_the_shell_hides_is_listed(work, shell):
    work.write_fake("""
        from engine.records.run import Leaving
        probe = FakeProbe()
        probe.train(2)
        probe.send(Leaving, error="KeyError: 3")
        sys.exit(1)
    """)
    assert work.tui("run", shell("python train.py | cat"), *REPORT).returncode == 0
    assert "raised KeyError: 3, and the command went on" in work.report()["unchecked"][0]


def test_a_launchers_status_and_stdin_are_its_own(work, shell):
    done = work.tui("run", shell("python -c 'print(input())'\nexit 7"), input=b"typed\n")
    assert (done.returncode, done.stdout) == (7, b"typed\n")


@pytest.mark.parametrize(("option", "code"), [("--max-steps=2", 0), thorough("--fail-fast", 1)])
def test_a_shell_script_does_not_go_on_after_its_training_was_stopped(work, shell, option, code):
    work.write_fake(FAKE + "        time.sleep(0.3)  # as long as torch takes to exit")
    work.write("trap 'echo trap' EXIT\npython train.py 3 faulty\necho inner", "inner.sh")
    done = work.tui("run", shell("bash inner.sh\necho outer"), option, *REPORT)
    assert (done.returncode, done.stdout) == (code, b"finally\ntrap\n")
    assert work.report()["status"] == "stopped"


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="handlers are read from /proc")
def test_a_signal_that_would_only_kill_the_shell_goes_to_the_script(work, shell):
    work.write_fake("""
        signal.signal(signal.SIGUSR1, lambda *_: Path("warned").write_text("1"))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
        probe = FakeProbe()
        Path("ready").write_text("1")
        probe.train_until("never")
    """)
    process = work.start("run", shell("python train.py\necho next"))
    work.read("ready")
    process.send_signal(signal.SIGUSR1)
    work.read("warned")
    process.terminate()
    done = finish(process)
    assert (done.returncode, done.stdout) == (5, b"")


def test_a_launcher_that_forwards_signals_is_spared_those_that_its_script_gets(work):
    work.write_fake("""
        signal.signal(signal.SIGINT, lambda *_: Path("interrupted").write_text("1"))
        probe = FakeProbe()
        Path("ready").write_text("1")
        probe.train_until("interrupted")
    """)
    (uv := work.folder / "uv").symlink_to(shutil.which("bash"))
    code = f"trap 'echo forwarded' INT; {sys.executable} train.py; echo ended"
    process = work.start("run", "--", str(uv), "-c", code)
    work.read("ready")
    process.send_signal(signal.SIGINT)
    assert finish(process).stdout == b"ended\n"


def test_a_chosen_seed_is_every_scripts_and_a_drawn_one_leaves_them_different(work, shell):
    script = work.write(DRAWS)
    parent = f"python -c 'import os; os.system(\"python {script}\")'"
    shell(f"{parent}\n{parent}\nRANK=1 python {script}")
    alone = work.tui("run", script, "--seed", "3").stdout
    first, second, other_rank = work.tui("run", "run.sh", "--seed", "3").stdout.splitlines(True)
    assert alone == first == second != other_rank
    drawn = work.tui("run", "run.sh", *REPORT).stdout
    assert len(set(drawn.splitlines())) == 3
    assert work.tui("run", "run.sh", "--seed", str(work.report()["seed"])).stdout == drawn


def test_a_replaced_pythonpath_is_mended_by_our_pth_file_or_else_fails_the_run(work, shell):
    python, site = bare_environment(work.folder / "venv")
    work.write("import sys; print('_torch_tui_engine' in sys.modules, sys.path)")
    script = shell(f"PYTHONPATH=. {python} train.py")
    unseen = work.tui("run", script, *REPORT)
    assert (unseen.returncode, work.report()["watched"]) == (3, False)
    assert b"PYTHONPATH" in unseen.stderr
    shutil.copy(BOOT_FOLDER / "torch_tui.pth", site)
    seen = work.tui("run", script)
    assert (seen.returncode, seen.stdout) == (0, unseen.stdout.replace(b"False", b"True"))
    assert work.tui(script, command=["bash"]).stdout == unseen.stdout
    assert work.tui("run", "--", python, "-I", "train.py").stdout.startswith(b"False")


def test_a_python_parent_that_replaces_pythonpath_still_has_its_children_watched(work):
    python, _ = bare_environment(work.folder / "venv")
    work.write("import sys, engine; print('_torch_tui_engine' in sys.modules)", "child.py")
    script = work.write(f"""
        import os, subprocess
        subprocess.run([{python!r}, "child.py"], env={{**os.environ, "PYTHONPATH": "."}})
        os.environ["PYTHONPATH"] = "elsewhere"
        os.system("{python} child.py")
        print(os.environ["PYTHONPATH"])
    """)
    assert work.tui("run", script).stdout == b"True\nTrue\nelsewhere\n"


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="libraries are read from /proc")
@pytest.mark.parametrize(
    ("start", "why"),
    [
        ("PYTHONPATH=. {}", "its PYTHONPATH was replaced"),
        thorough("{} -uI", "python -I keeps our probe out"),
        thorough("env -i {}", "its environment was cleared"),
    ],
)
def test_one_script_that_was_seen_does_not_vouch_for_another(work, shell, start, why):
    python, _ = bare_environment(work.folder / "venv")
    work.write_fake(FAKE)
    work.write("stands for torch's", "libtorch_python.so")
    loads = """
        import mmap, os, sys
        mapped = mmap.mmap(os.open("libtorch_python.so", os.O_RDWR), 0)
        sys.stdin.read()
    """
    script = shell(f"python train.py 2\n{start.format(python)} {work.write(loads, 'unseen.py')}")
    process = work.start("run", script)
    warning = next(line for line in process.stderr if b"not watched" in line)
    assert f"unseen.py: {why}".encode() in warning and finish(process).returncode == 3


def test_a_torch_that_is_too_old_is_named(work):
    work.write("__version__ = '2.1.2+cu118'", "torch.py")
    done = work.tui("run", "--", sys.executable, "-c", "import torch; print('ran')")
    assert (done.returncode, done.stdout) == (3, b"ran\n")
    assert b"it has torch 2.1.2+cu118, and we need 2.4 or later" in done.stderr
