"""What the runner tells a probe."""

from typing import Literal

from .plain import Plain

SETTINGS_VARIABLE = "TORCH_TUI_SETTINGS"


class Settings(Plain):
    """Reaches every process of the script as JSON in `SETTINGS_VARIABLE`."""

    socket: str
    launched: bool = False  # by `tui run -- COMMAND`
    boot_path: list[str] = []  # what starts the probe when it is on `sys.path`
    seed: int | None = None
    device: str | None = None
    max_steps: int | None = None
    trace_step: int | None = None
    gradcheck: bool = False
    await_verdicts: bool = False  # with a dashboard or --fail-fast
    writes_log: str | None = None  # with a dashboard: where to note the paths that are written
    capsules: Literal["auto", "off", "batch", "full"] = "auto"
    capsule_folder: str | None = None  # this run's own, made at the first need; None keeps nothing
    replay: str | None = None  # the path of a full capsule to put in


class Command(Plain):
    pass


class Go(Command):
    """Run, and pause at the first of these targets. It replaces all earlier targets.

    Counts are absolute, so that ranks agree; a target already passed pauses at the next chance.
    """

    step: int | None = None  # when this step has ended
    backward_calls: int | None = None  # when the run has done this many backwards
    track: int | None = None  # when this track next steps
    update: bool = False  # before an optimizer next writes
    condition: str | None = None  # see `engine.conditions`
    script_pauses: bool = False  # at `engine.pause`


class Hold(Command):
    """Pause after the next backward or optimizer step."""


class Attend(Command):
    """How closely the script is attended from now on. It replaces `Settings.await_verdicts`."""

    # After which records to wait for a `Verdict`: none, alarming ones, or also before each update.
    verdicts: Literal["never", "alarms", "updates"]
    keeps_step: bool  # its batch and its update, which a viewer may ask about


class Stop(Command):
    """End the script at the next chance, so that its `finally` blocks and atexit handlers run."""

    reason: str = "stopped by the user"


class Welcome(Command):
    """The answer to `Hello`."""

    rank: int
    go: Go


class Verdict(Command):
    """The answer to `AwaitingVerdict`."""

    action: Literal["continue", "pause", "stop"]


class Evaluate(Command):
    """Answered with `Evaluation`."""

    request: int
    source: str


class Inspect(Command):
    """Answered with `Inspection`."""

    request: int
    param: int


class ShowBatch(Command):
    """Answered with `BatchContents`."""

    request: int


Question = Evaluate | Inspect | ShowBatch
