"""The life of a run: its start and end, its processes, its output and its findings."""

from collections.abc import Hashable
from typing import Literal

from .base import Place, Record, StepRecord

Severity = Literal["error", "warning"]
Status = Literal["completed", "stopped", "failed"]
Phase = Literal["input", "forward", "backward", "optimizer"]
Certainty = Literal["exact", "inferred", "unknown"]
UNWATCHED = "unwatched"  # the key of an `Unchecked` which says that training may have gone unseen
CAPTURED = "capture"  # that of training in a CUDA graph, whose replays are not seen


class RunStarted(Record, tag="run"):
    """The first record, made by the runner."""

    PUBLIC = True

    argv: list[str]  # as the script sees it, less any secrets; ["-m", module, ...] for a module
    cwd: str
    started_at: float  # Unix time
    seed: int  # the one given, or the one drawn so that the run can be repeated
    command: list[str] = []  # the `tui run ...` that repeats this run, seed included
    device: str | None = None  # as asked for with --device
    max_steps: int | None = None
    nproc: int = 1
    ignores: list[str] = []  # as RULE:GLOB, for the rules that judge merged recordings

    def identity(self) -> Hashable:
        return self.rank


class RunEnded(Record, tag="end"):
    """The last record, made by the runner."""

    PUBLIC = True

    status: Status
    exit_code: int  # the script's own; 128+N for signal N
    signal: str | None = None
    message: str = ""
    backward_calls: int = 0
    optimizer_steps: int = 0
    duration_s: float = 0.0

    def identity(self) -> Hashable:
        return self.rank


class Hello(Record, tag="process"):
    """A process has begun to train. The runner answers with `Welcome`.

    Launchers and DataLoader workers never send one. `rank` counts only if `distributed`;
    otherwise the runner gives out the lowest rank not yet used.
    """

    PUBLIC = True

    pid: int
    distributed: bool = False
    world_size: int = 1
    torch_version: str = ""
    argv: list[str] = []  # of its script, less any secrets; ["-m", module, ...] for a module
    python: str = ""  # its interpreter's path
    job: str = ""  # equal in the processes that train together
    spans_machines: bool = False  # some ranks of its job are on another machine
    stage: int = 0  # the runner numbers the scripts in the order in which they begin
    first_step: int = 0  # the run's number for the step that this script counts as 0

    def identity(self) -> Hashable:
        return self.rank, self.stage


class Output(StepRecord, tag="output"):
    """Text from the script, not yet cleaned, in chunks that need not end at a line's end."""

    PUBLIC = True

    text: str
    stream: Literal["stdout", "stderr"] = "stdout"
    step: int = 0


class Source(Record, tag="source"):
    """A file that a finding or pause points at, so that a recording can show it anywhere.

    The runner blanks the lines that are far from those places. A later record replaces this one.
    """

    file: str
    text: str

    def identity(self) -> Hashable:
        return self.file


class Paused(Record, tag="paused"):
    """The script waits for a command."""

    step: int
    microbatch: int  # backwards done in this step
    backward_calls: int  # backwards done in the run
    point: Literal["backward", "before-update", "step", "script"]
    reason: str = ""
    place: Place | None = None


class Resumed(Record, tag="resumed"):
    """The script has left its pause."""


class AwaitingVerdict(Record, tag="awaiting_verdict"):
    """The probe has sent something alarming, and waits for a `Verdict`."""


class Stopping(Record, tag="stopping"):
    """The probe is about to end the script with SystemExit(0)."""

    reason: str


class Leaving(Record, tag="leaving"):
    """A process's last record. One that is killed or crashes never sends it."""

    error: str = ""  # the exception that ended it, if one did


class Unchecked(Record, tag="unchecked"):
    """Something that could not be checked. A later record with the same key replaces it."""

    PUBLIC = True

    key: str
    text: str

    def identity(self) -> Hashable:
        return self.rank, self.key


class Finding(Record, tag="finding"):
    """What a rule reports. A later record with the same `id` replaces it."""

    PUBLIC = True

    rule: str
    severity: Severity
    step: int  # where the evidence begins
    message: str  # what happened, in a sentence or two
    id: int = 0
    count: int = 1
    subjects: list[str] = []
    evidence: list[str] = []  # a line each
    remedy: str = ""
    file: str | None = None
    line: int | None = None
    params: list[int] = []  # rows to highlight, as ids on `rank`
    ranks: list[int] = []  # every rank that reported it; empty in a run of one process
    test: str | None = None  # the pytest test in which it arose
    script: str | None = None  # the one in which it arose, where a run has several
    withdrawn: bool = False  # later steps disproved it: it leaves the report and the exit status
    phase: Phase | None = None
    op: str | None = None
    certainty: Certainty | None = None
    samples: list[int] | None = None  # dataset indices, where rows of a batch are to blame

    def identity(self) -> Hashable:
        return self.id
