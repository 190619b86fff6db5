import os
import subprocess
import sys

import pytest

from engine.python_options import isolating_option


@pytest.mark.parametrize(
    ("line", "option"),
    [
        ("job.py", None),
        ("-I job.py", "-I"),
        ("-uS job.py", "-S"),
        ("-RE job.py", "-E"),
        ("-X dev -I job.py", "-I"),
        ("-uX dev -I job.py", "-I"),
        ("-Wignore -E job.py", "-E"),
        ("--check-hash-based-pycs never -S job.py", "-S"),
        ("-Ic pass", "-I"),
        ("-Wignore::ImportWarning job.py", None),
        ("-W error::SyntaxWarning job.py", None),
        ("job.py -I", None),
        ("-- job.py -I", None),
        ("-m job -E", None),
        ("-umjob -S", None),
        ("-c pass -I", None),
    ],
)
def test_an_option_isolates_exactly_where_python_skips_our_start_up(tmp_path, line, option):
    (tmp_path / "job.py").touch()
    (tmp_path / "sitecustomize.py").write_text("print('started')")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    said = subprocess.check_output([sys.executable, *line.split()], cwd=tmp_path, env=environment)
    assert isolating_option(line.split()) == option
    assert (b"started" in said) == (option is None)
