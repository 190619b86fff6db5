"""What goes wrong around a long run: signals, crashes, closed pipes and full disks."""

import json
import os
import resource
import signal
from pathlib import Path

import pytest

from tests.support.processes import TUI, Terminal, alive, finish, wait_until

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


def test_ctrl_c_is_a_keyboard_interrupt_and_lets_finally_run(work):
    process, pid = start_training(work)
    process.send_signal(signal.SIGINT)
    done = finish(process)
    assert (done.returncode, work.report()["status"]) == (130, "stopped")
    assert done.stderr.count(b"Traceback") == 1 and b"KeyboardInterrupt" in done.stderr
    assert work.read("finally") == "ran" and not alive(pid)


def test_more_ctrl_cs_escalate_and_leave_no_process(work):
    process, pid = start_training(
        work,
        source="""
        for name in ("SIGINT", "SIGTERM"):
            signal.signal(getattr(signal, name), lambda *_, name=name: Path(name).write_text("!"))
        stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
        Path("pid").write_text(str(stray.pid))
        time.sleep(600)
        """,
    )
    for name in ("SIGINT", "SIGTERM"):
        process.send_signal(signal.SIGINT)
        work.read(name)
    process.send_signal(signal.SIGINT)
    assert finish(process).returncode == 128 + signal.SIGKILL
    assert work.report()["status"] == "stopped" and not alive(pid)


def test_a_schedulers_signals_reach_the_script_once_each(work):
    process, _ = start_training(
        work,
        source="""
        def note(number, _):
            print(signal.Signals(number).name)
            Path(str(number)).write_text("!")
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
            signal.signal(number, note)
        Path("pid").write_text(str(os.getpid()))
        FakeProbe().train_until("go")
        """,
    )
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        process.send_signal(number)
        work.read(str(int(number)))
    work.touch("go")
    done = finish(process)
    assert (done.returncode, done.stdout) == (0, b"SIGUSR1\nSIGUSR2\nSIGTERM\n")
    assert work.report()["status"] == "completed"


def test_an_unhandled_sigterm_ends_the_script_and_the_report_is_written(work):
    process, _ = start_training(work)
    process.terminate()
    assert finish(process).returncode == 143
    assert work.report()["signal"] == "SIGTERM"


def test_a_worker_may_finish_saving_after_its_parent_is_killed(work):
    work.write_fake(
        """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            Path("pid").write_text(str(os.getpid()))
            time.sleep(600)
        finally:
            print("x" * 10**6)
        """,
        "worker.py",
    )
    process, _ = start_training(work, source="subprocess.run([sys.executable, 'worker.py'])")
    process.terminate()
    done = finish(process)
    assert (done.returncode, len(done.stdout)) == (143, 10**6 + 1)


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


def test_a_headless_run_outlives_its_terminal(work):
    terminal = Terminal(work, "run", work.write_fake(TRAINS_UNTIL_TOLD), "--headless", *REPORT)
    work.read("pid")
    terminal.hang_up()
    work.touch("go")
    assert terminal.wait() == 0
    assert (work.read("done"), work.report()["status"]) == ("trained", "completed")


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads /proc")
def test_ctrl_z_suspends_the_script_too(work):
    process = work.start("run", work.write_fake(TRAINS_UNTIL_TOLD), process_group=0)
    pid = int(work.read("pid"))
    process.send_signal(signal.SIGTSTP)
    for stopped in (pid, process.pid):
        wait_until(lambda p=stopped: ") T " in Path(f"/proc/{p}/stat").read_text())
    process.send_signal(signal.SIGCONT)
    work.touch("go")
    assert finish(process).returncode == 0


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


def test_a_full_disk_gives_one_warning_and_training_goes_on(work):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    work.env["PYTHONDONTWRITEBYTECODE"] = "1"
    done = work.tui("run", work.write_fake("FakeProbe().train(3000)"), *REPORT, preexec_fn=limit)
    assert (done.returncode, work.report()["optimizer_steps"]) == (0, 3000)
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
