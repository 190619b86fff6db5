"""The commands that look at one step more closely, ready to be pasted."""

import shlex
from collections.abc import Sequence

from ...records.capsules import Capsule


def replay_command(capsule: Capsule) -> str:
    return shlex.join(["tui", "replay", capsule.path])


def trace_command(repeat: Sequence[str], step: int) -> str:
    """`repeat` is the `tui run ...` that repeats the run, if that is known."""
    words = list(repeat) or ["tui", "run", "SCRIPT"]
    end = words.index("--") if "--" in words else len(words)
    if "--trace-step" in words[: end - 1]:
        words[words.index("--trace-step") + 1] = str(step)
    else:
        words[end:end] = ["--trace-step", str(step)]
    return shlex.join(words)
