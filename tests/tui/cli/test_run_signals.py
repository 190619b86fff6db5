"""Signals reach a headless script as under python, and its own shutdown is never cut short."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.processes import TUI, Terminal, alive, finish, wait_until

REPORT = ("--report", "report.json")
TRAINS_UNTIL_TOLD = """
    try:
        Path("pid").write_text(str(os.getpid()))
        FakeProbe().train_until("go")
    finally:
        Path("finally").write_text("ran")
"""
# Signals are passed on in order, so once the last one has come, any echo of the others has too.
LAST = signal.SIGPROF
IGNORED = [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT]
NOTES_SIGNALS = """
    def note(number, _):
        with open("signals", "a") as file:
            print(signal.Signals(number).name, file=file)
    for name in "INT TERM HUP QUIT USR1 XCPU PROF".split():
        signal.signal(getattr(signal, f"SIG{name}"), note)
    Path("pid").write_text(str(os.getpid()))
    FakeProbe().train_until("go")
"""


@pytest.fixture(autouse=True)
def _no_script_outlives_a_failed_test(work):
    yield
    work.touch("go")


def start_training(work, *options, source=TRAINS_UNTIL_TOLD):
    process = work.start("run", work.write_fake(source), *REPORT, *options, preexec_fn=os.setpgrp)
    return process, int(work.read("pid"))


def start_ignoring(work, source, *options):
    """As `nohup tui run ... &` in a shell script."""
    shell = ["/bin/sh", "-c", 'trap "" HUP INT QUIT; exec "$@"', "sh", *TUI]
    arguments = ["run", work.write_fake(source), *REPORT, *options]
    process = work.start(*arguments, command=shell, preexec_fn=os.setpgrp)
    work.read("pid")
    return process


def await_line(process, text):
    assert any(text in line for line in process.stderr)


def family(process):
    ours = psutil.Process(process.pid)
    return [ours, *ours.children(recursive=True)]


def to_tui(process, number):
    process.send_signal(number)


def to_the_group(process, number):
    os.killpg(process.pid, number)


def to_every_process(process, number):
    for member in family(process):
        member.send_signal(number)


def to_those_that_name_the_script(process, number):
    for member in family(process):
        if "train.py" in member.cmdline():
            member.send_signal(number)


@pytest.mark.parametrize("start", ["", "    os.setpgrp()"], ids=["our group", "its own group"])
@pytest.mark.parametrize(
    "send", [to_tui, to_the_group, to_every_process, to_those_that_name_the_script]
)
def test_each_signal_arrives_once(work, send, start):
    names = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGXCPU"]
    process, _ = start_training(work, source=start + NOTES_SIGNALS)
    for name in names:
        send(process, getattr(signal, name))
    # Python's handlers interrupt each other, so one sent at once could overtake these.
    wait_until(lambda: set(names) <= set(work.read("signals").split()))
    process.send_signal(LAST)
    wait_until(lambda: LAST.name in work.read("signals"))
    work.touch("go")
    assert finish(process).returncode == 0
    assert sorted(work.read("signals").split()) == sorted([*names, LAST.name])


@pytest.mark.parametrize("send", [to_tui, to_the_group])
def test_signals_ignored_at_the_start_reach_a_script_that_sets_handlers(work, send):
    process = start_ignoring(work, NOTES_SIGNALS)
    for number in IGNORED:
        send(process, number)
    process.send_signal(LAST)
    wait_until(lambda: LAST.name in work.read("signals"))
    work.touch("go")
    assert finish(process).returncode == 0
    assert sorted(work.read("signals").split()) == sorted(each.name for each in [*IGNORED, LAST])


def test_signals_ignored_at_the_start_end_nothing_however_often_they_come(work):
    process = start_ignoring(work, NOTES_SIGNALS.replace("INT TERM HUP QUIT", "TERM"))
    for count in range(1, 4):
        for number in [*IGNORED, LAST]:
            process.send_signal(number)
        wait_until(lambda n=count: work.read("signals").split() == [LAST.name] * n)
    work.touch("go")
    assert (finish(process).returncode, work.report()["status"]) == (0, "completed")


def test_nohup_holds_for_a_second_run_in_one_process_as_in_a_replay(work):
    script = work.write("""
        import signal
        from tui.cli.signals import Signals
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        print([signal.SIGHUP in Signals().ignored for _ in range(2)])
    """)
    assert work.python(script).stdout == b"[True, True]\n"


def test_nohup_holds_for_ranks_although_torchrun_handles_the_hangup(work):
    process = start_ignoring(work, NOTES_SIGNALS, "--nproc", "1")
    to_the_group(process, signal.SIGHUP)
    process.terminate()
    wait_until(lambda: work.read("signals"))
    work.touch("go")
    finish(process)
    assert work.read("signals").split() == ["SIGTERM"]


@pytest.mark.parametrize("start", ["", "    os.setsid()"], ids=["our group", "its own session"])
def test_killing_our_group_kills_the_script_and_leaves_no_process(work, start):
    process, _ = start_training(work, source=start + TRAINS_UNTIL_TOLD)
    pids = [member.pid for member in family(process)]
    os.killpg(process.pid, signal.SIGKILL)
    assert finish(process).returncode == -signal.SIGKILL
    wait_until(lambda: not any(map(alive, pids)))


def test_ctrl_c_escalates_only_when_pressed_again_and_leaves_no_process(work):
    stray = """
    stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path("stray").write_text(str(stray.pid))"""
    process, pid = start_training(work, source=stray + NOTES_SIGNALS)
    to_the_group(process, signal.SIGINT)
    await_line(process, b"waiting for the script to end. Ctrl-C again terminates it")
    assert work.read("signals").split() == ["SIGINT"]
    to_the_group(process, signal.SIGINT)
    wait_until(lambda: work.read("signals").split() == ["SIGINT", "SIGINT", "SIGTERM"])
    to_the_group(process, signal.SIGINT)
    assert finish(process).returncode == 128 + signal.SIGKILL
    assert not alive(pid) and not alive(int(work.read("stray")))


def test_we_say_that_we_wait_for_a_script_at_its_step_limit(work):
    source = """
        Path("pid").write_text(str(os.getpid()))
        try:
            FakeProbe().train(9)
        finally:
            while not os.path.exists("go"):
                time.sleep(0.01)
    """
    process, _ = start_training(work, "--max-steps", "2", source=source)
    await_line(process, b"waiting for the script to end")
    work.touch("go")
    assert finish(process).returncode == 0


def test_a_worker_whose_launcher_died_of_a_schedulers_signal_gets_no_second_one(work):
    work.write_fake(NOTES_SIGNALS, "worker.py")
    process, _ = start_training(work, source="subprocess.run([sys.executable, 'worker.py'])")
    to_every_process(process, signal.SIGTERM)
    await_line(process, b"waiting for the script to end")
    work.touch("go")
    assert (finish(process).returncode, work.read("signals")) == (143, "SIGTERM\n")


def test_ctrl_c_is_a_keyboard_interrupt_and_lets_finally_run(work):
    process, pid = start_training(work)
    process.send_signal(signal.SIGINT)
    done = finish(process)
    assert (done.returncode, work.report()["status"]) == (130, "stopped")
    assert done.stderr.count(b"Traceback") == 1 and b"KeyboardInterrupt" in done.stderr
    assert work.read("finally") == "ran" and not alive(pid)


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


@pytest.mark.parametrize(
    ("shell", "code"), [('exec "$@"', 128 + signal.SIGHUP), ('trap "" HUP; exec "$@"', 0)]
)
def test_a_headless_script_outlives_its_terminal_only_as_under_nohup(work, shell, code):
    arguments = ["run", work.write_fake(TRAINS_UNTIL_TOLD), "--headless", *REPORT]
    terminal = Terminal(work, *arguments, command=["/bin/sh", "-c", shell, "sh", *TUI])
    work.read("pid")
    terminal.hang_up()
    if code == 0:
        work.touch("go")
    assert terminal.wait() == work.report()["exit_code"] == code


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads /proc")
def test_ctrl_z_suspends_the_script_too(work):
    process = work.start("run", work.write_fake(TRAINS_UNTIL_TOLD), preexec_fn=os.setpgrp)
    pid = int(work.read("pid"))
    process.send_signal(signal.SIGTSTP)
    for stopped in (pid, process.pid):
        wait_until(lambda p=stopped: ") T " in Path(f"/proc/{p}/stat").read_text())
    process.send_signal(signal.SIGCONT)
    work.touch("go")
    assert finish(process).returncode == 0
