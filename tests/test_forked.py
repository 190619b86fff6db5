"""A forked run must be like a run in a new process, or the tests that use it prove nothing."""

import signal

import pytest

OBSERVER = """
    import atexit, inspect, os, sys

    atexit.register(print, "at exit")
    print(__name__, __file__, sys.argv, sys.path, len(inspect.stack()), sys.stdin.read())
    print("a warning", file=sys.stderr)
    {ending}
"""


@pytest.mark.parametrize("ending", ["pass", "sys.exit(7)", "sys.exit('why')", "1 / 0", "1 +"])
def test_a_plain_run_is_pythons_own(ending, forked, work):
    script = work.folder / work.write(OBSERVER.format(ending=ending))
    run, fresh = forked.plain(script, "--flag"), work.python(script, "--flag")
    assert run.returncode == fresh.returncode
    stderr = run.stderr.partition("nanobind: leaked")[0]  # from Triton, which the server imports
    assert (run.stdout, stderr) == (fresh.stdout.decode(), fresh.stderr.decode())


def test_a_crash_is_a_result_and_keeps_the_records_before_it(forked, work):
    source = """
        import os, signal, torch

        torch.ones(2, requires_grad=True).sum().backward()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    run = forked.watched(work.folder / work.write(source))
    assert run.returncode == -signal.SIGKILL
    assert [backward.loss for backward in run.backwards] == [2.0]
