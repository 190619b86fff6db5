"""The commands that look at one step more closely, ready to be pasted."""

import shlex
from collections.abc import Iterable, Sequence

from ...records.capsules import Capsule
from ...records.run import Finding


def best_capsule(capsules: Iterable[Capsule], findings: Sequence[Finding]) -> Capsule | None:
    """Of the fullest, the first error's. Every rank gets a NaN, but its finding's has the cause."""
    errors = {finding.step for finding in findings if finding.severity == "error"}
    found = {(finding.step, finding.rank) for finding in findings}

    def order(one: Capsule) -> tuple[int, ...]:
        fullness = one.kind != "full", one.kind is None
        return *fullness, one.step not in errors, one.step, (one.step, one.rank) not in found

    return min(capsules, key=order, default=None)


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
