"""Watching changes nothing: each script in corpus/harmless prints what it can observe of itself."""

import re

from tests.support.corpus import CORPUS, cases
from tests.support.processes import scripts_lines

# Each line of torch's own log begins with a time and a pid.
TIME_AND_PID = re.compile(r"\d\d:\d\d:\d\d\S* [\d:]*")


@cases(lambda case: case["kind"] == "harmless" and not case.get("startup"))
def test_a_script_cannot_tell_that_it_is_watched(case, forked):
    plain, run = forked.plain(CORPUS / case["script"]), forked.watched(CORPUS / case["script"])
    assert plain.returncode == case["exit_code"], plain.stderr
    assert run.returncode == plain.returncode, run.stderr
    assert run.stdout == plain.stdout
    assert TIME_AND_PID.sub("", run.stderr) == TIME_AND_PID.sub("", plain.stderr)
    assert (run.findings, run.failures) == ([], [])
    # A probe that had silently stopped would be harmless too.
    assert run.backwards or run.unchecked or case.get("may_go_unwatched")


@cases(lambda case: case["kind"] == "harmless" and case.get("startup"))
def test_start_up_leaves_no_trace(case, work):
    script = str(CORPUS / case["script"])
    plain, done = work.python(script), work.tui("run", script, "--report", "report.json")
    assert done.returncode == plain.returncode == case["exit_code"], done.stderr
    assert done.stdout == plain.stdout
    assert scripts_lines(done.stderr) == plain.stderr
    report = work.report()
    assert (report["findings"], report["unchecked"]) == ([], [])
    assert report["backward_calls"] > 0
