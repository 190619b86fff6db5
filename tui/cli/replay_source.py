"""Finds the capsule that `tui replay` is to use, or says why there is none."""

import contextlib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from engine.recording import Recording
from engine.records.capsule_file import (
    MAGIC,
    SUFFIX,
    CapsuleError,
    CapsuleHeader,
    read_header,
    verify,
)
from engine.records.capsules import Capsule
from engine.records.run import Finding, RunStarted
from engine.rules.wording.commands import best_capsule, trace_command
from engine.runner.starts import Start, own_start

from .errors import Refusal
from .recording_errors import refusing


@dataclass(frozen=True)
class Source:
    path: str  # of a whole, full capsule
    header: CapsuleHeader
    start: Start | None  # None unless a run of this user's made it here
    step: int  # as the whole run counts
    run: RunStarted | None = None  # as a recording tells it, which may be anyone's
    recordings: tuple[str, ...] = ()

    @property
    def repeat(self) -> list[str]:
        """The `tui run ...` that repeats the run, to be shown and never run. It may be empty."""
        return self.start.repeat if self.start else _repeat(self.run)


def find_source(path: Path | None, step: int | None) -> Source:
    """`path` is a capsule, or else whatever `Recording` takes."""
    if path and _is_capsule(path):
        found = os.path.abspath(path)
        header, start = _header(found, ""), own_start(found)
        held = start.step if start else header.step
        if step not in (None, held):
            raise Refusal(f"--step {step}: {path} holds step {held}")
        return Source(found, header, start, held)
    return _in_recording(path, step)


def _in_recording(path: Path | None, step: int | None) -> Source:
    with refusing():
        recording = Recording(path)
        history = recording.load()
        recording.stop.set()
    run = history.state().run
    capsule = _chosen(history.capsules(), history.findings(), step, run)
    beside = os.path.join(recording.paths[0].parent, os.path.basename(capsule.path))
    found = next(filter(os.path.exists, map(os.path.abspath, [capsule.path, beside])), None)
    instead = _instead(run, capsule.step)
    if found is None:
        raise Refusal(
            f"the capsule of step {capsule.step} is gone, or on another machine: {capsule.path}. "
            f"If you have a copy, put it beside the recording.{instead}"
        )
    recordings = tuple(map(os.path.abspath, recording.paths))
    return Source(found, _header(found, instead), own_start(found), capsule.step, run, recordings)


def _is_capsule(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.suffix != SUFFIX and path.is_file():
            with open(path, "rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return path.suffix == SUFFIX


def _header(path: str, instead: str) -> CapsuleHeader:
    try:
        header = read_header(path)
        if header.kind == "full":
            verify(path)
            return header
    except CapsuleError as error:
        raise Refusal(f"{error}{instead}") from None
    raise Refusal(f"{path} holds only a batch. A run with --capsules full keeps all.{instead}")


def _chosen(
    capsules: list[Capsule], findings: list[Finding], step: int | None, run: RunStarted | None
) -> Capsule:
    findings = [finding for finding in findings if not finding.withdrawn]
    full = sorted({capsule.step for capsule in capsules if capsule.kind == "full"})
    others = f" --step can replay: {', '.join(map(str, full))}." if full else ""
    wanted = [
        one for one in capsules if (one.cause == "error" if step is None else one.step == step)
    ]
    if capsule := best_capsule(wanted, findings):
        if capsule.kind == "full":
            return capsule
        why = capsule.why_not or "a run with --capsules full keeps all"
        what = "a capsule of only its batch" if capsule.kind else "no capsule"
        raise Refusal(
            f"step {capsule.step} has {what} ({why}).{others}{_instead(run, capsule.step)}"
        )
    if step is None:
        bad = [f.step for f in findings if f.severity == "error" or f.rule == "non-finite"]
        if (step := min(bad, default=None)) is None:
            name = shlex.join(run.argv[:1]) if run else "the script"
            raise Refusal(f"the run of {name} had no error, so no step is there to replay.{others}")
    raise Refusal(f"step {step} was not kept in a capsule.{others}{_instead(run, step)}")


def _repeat(run: RunStarted | None) -> list[str]:
    return run.command if run and run.command[:2] == ["tui", "run"] else []


def _instead(run: RunStarted | None, step: int) -> str:
    return f" To trace that step in a repeat of the run: {trace_command(_repeat(run), step)}"
