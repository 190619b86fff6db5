"""Runs `tui replay` on the terminal that the dashboard has stepped back from."""

import os
import subprocess
import sys
from contextlib import suppress

_OUTCOMES = {
    0: "The replayed step has no error.",
    1: "The replayed step has an error.",
    2: "The replay could not start.",
}


def replay_beside(capsule_path: str) -> str:
    """Blocks until the user has left the replay and read its verdict. Returns a line to show."""
    # From the root, no module of the user's can be taken for one of ours.
    path = os.path.abspath(capsule_path)  # a recording may name anything, such as an option
    done = subprocess.run([sys.executable, "-m", "tui", "replay", path], cwd="/")
    print("Press Enter to go back to the run.", end=" ", file=sys.__stderr__, flush=True)
    with suppress(OSError), open(0, "rb", buffering=0, closefd=False) as keys:
        keys.readline()
    return _OUTCOMES.get(done.returncode, "The replay did not repeat the step.")
