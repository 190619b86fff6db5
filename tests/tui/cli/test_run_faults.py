"""What goes wrong around a long run: crashes, closed pipes and full disks."""

import json
import os
import resource
import signal
from pathlib import Path

import pytest

from tests.support.processes import TUI, alive, finish, wait_until

REPORT = ("--report", "report.json")
TRAINS_UNTIL_TOLD = """
    probe = FakeProbe()
    try:
        probe.train(2)
        Path("pid").write_text(str(os.getpid()))
        probe.train_until("go")
        for _ in range(3000):
            print("x" * 99, flush=True)
            print("y", file=sys.stderr)
        Path("done").write_text("trained")
    finally:
        Path("finally").write_text("ran")
"""


def start_training(work, *options, source=TRAINS_UNTIL_TOLD):
    process = work.start("run", work.write_fake(source), *REPORT, *options)
    return process, int(work.read("pid"))


def recorded(work, kind):
    lines = work.tui("export", "run.rec", "--to", "jsonl").stdout.splitlines()
    return [row for row in map(json.loads, lines) if row["type"] == kind]


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSEGV"])
def test_a_killed_script_fails_with_its_signal_and_keeps_every_step(work, name):
    script = work.write_fake(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        Path("worker").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        FakeProbe().train(500)
        os.kill(os.getpid(), signal.{name})
    """)
    done = work.tui("run", script, *REPORT, "--record", "run.rec")
    assert done.returncode == 128 + getattr(signal, name)
    report = work.report()
    assert (report["status"], report["signal"], report["optimizer_steps"]) == ("failed", name, 500)
    assert f"failed (killed by {name}".encode() in done.stderr
    assert len(recorded(work, "step")) == 500
    assert not alive(int(work.read("worker")))


def test_the_script_trains_on_and_prints_after_we_are_killed(work):
    work.write("an earlier run's", "report.json")
    process, pid = start_training(work, "--record", "run.rec")
    wait_until(lambda: recorded(work, "step"))
    process.kill()
    process.wait()
    work.touch("go")
    assert finish(process).stdout == (b"x" * 99 + b"\n") * 3000
    assert work.read("done") == "trained"
    assert not (work.folder / "report.json").exists()
    wait_until(lambda: not alive(pid))


@pytest.mark.parametrize("format", ["text", "jsonl"])
@pytest.mark.parametrize("work_done", ["probe.train(1)", "pass"])
def test_a_reader_that_leaves_ends_the_run_cleanly(work, format, work_done):
    script = work.write_fake(f"""
        probe = {work_done != "pass"} and FakeProbe()
        while True:
            {work_done}
            print("line", flush=True)
            time.sleep(0.002)
    """)
    process = work.start("run", script, *REPORT, "--format", format)
    process.stdout.readline()
    process.stdout.close()
    done = finish(process)
    assert (done.returncode, work.report()["status"]) == (0, "stopped")
    assert b"Traceback" not in done.stderr and b"its output was closed" in done.stderr


def test_a_reader_that_stalls_does_not_hold_up_training(work):
    process, _ = start_training(work)
    work.touch("go")
    assert work.read("report.json")  # with 300 kB unread, far more than a pipe holds
    assert len(finish(process).stdout) == 300_000


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads /proc")
def test_100_mb_of_output_pass_through_in_bounded_memory(work):
    script = work.write("""
        import os, sys
        for blocks in (10, 990):
            for _ in range(blocks):
                sys.stdout.buffer.write((b"\\xff" + b"x" * 998 + b"\\n") * 100)
            status = open(f"/proc/{os.getppid()}/status").read()
            print(status.split("VmHWM:")[1].split()[0], file=open("peaks_kib", "a"), flush=True)
    """)
    with work.start("run", script) as process:
        assert sum(map(len, iter(lambda: process.stdout.read(2**20), b""))) == 100 * 10**6
    early, late = map(int, work.read("peaks_kib").split())
    assert late - early < 50_000


@pytest.mark.parametrize(("options", "code"), [([], 0), (["--record", "run.rec"], 3)])
def test_a_full_disk_gives_one_warning_and_training_goes_on(work, options, code):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    work.env["PYTHONDONTWRITEBYTECODE"] = "1"
    done = work.tui(
        "run", work.write_fake("FakeProbe().train(3000)"), *REPORT, *options, preexec_fn=limit
    )
    assert (done.returncode, work.report()["optimizer_steps"]) == (code, 3000)
    assert done.stderr.count(b"Training goes on") == 1


def test_an_unwritable_state_folder_gives_one_warning(work):
    work.write("a file where the folder should be", "state")
    done = work.tui("run", work.write_fake("FakeProbe().train(3)"), *REPORT)
    assert (done.returncode, work.report()["optimizer_steps"]) == (0, 3)
    assert done.stderr.count(b"not recorded") == 1 and b"tui open" not in done.stderr


def test_closed_standard_streams_do_not_stop_a_run(work):
    shell = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *TUI]
    script = work.write_fake("FakeProbe().train(3); print('lost')")
    assert work.tui("run", script, *REPORT, command=shell).returncode == 0
    assert work.report()["optimizer_steps"] == 3


def test_the_sockets_folder_is_private_and_removed(work):
    work.env["TMPDIR"] = str(work.folder / ("deep" * 40))
    os.mkdir(work.env["TMPDIR"])
    script = work.write_fake("""
        folder = Path(FakeProbe().settings.socket).parent
        print(folder, oct(folder.stat().st_mode & 0o777))
    """)
    folder, mode = work.tui("run", script).stdout.decode().split()
    assert mode == "0o700" and not os.path.exists(folder)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="writes to /dev/full")
@pytest.mark.parametrize("format", ["text", "jsonl"])
def test_lost_output_is_no_pass(work, format):
    script = work.write_fake("FakeProbe().train(3); print('result')")
    with open("/dev/full", "w") as full:
        done = work.tui("run", script, "--format", format, stdout=full)
    assert done.returncode == 3 and b"output was lost: No space left" in done.stderr


@pytest.mark.parametrize("option", ["--report", "--junit", "--format"])
def test_a_file_that_could_not_be_written_is_no_pass(work, option):
    os.mkdir(work.folder / "out")
    work.env["GITHUB_STEP_SUMMARY"] = "out/file"
    script = work.write_fake("FakeProbe().train(3); os.rmdir('out')")
    value = "github" if option == "--format" else "out/file"
    done = work.tui("run", script, option, value, "--fail-on", "never")
    assert done.returncode == 3 and b"cannot write" in done.stderr


@pytest.mark.parametrize(("fail_on", "code"), [("error", 3), ("never", 0)])
def test_a_probe_that_cannot_start_in_any_process_is_no_pass(work, fail_on, code):
    work.write("", "torch.py")  # it has nothing of what the probe needs
    script = work.write_fake("subprocess.run([sys.executable, '-c', 'import torch; print(1)'])")
    done = work.tui("run", script, *REPORT, "--junit", "r.xml", "--fail-on", fail_on)
    assert (done.returncode, done.stdout, work.report()["watched"]) == (code, b"1\n", False)
    assert "the probe could not start" in work.report()["unchecked"][0]
    assert b": not watched\n" in done.stderr and b"no findings" not in done.stderr
    assert ("<error" in work.read("r.xml")) == bool(code)
