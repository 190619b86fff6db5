"""What to run, and the command line and environment that run it."""

import json
import os
import secrets
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..records.commands import SETTINGS_VARIABLE, Go, Settings
from ..records.run import Severity
from ..rules.ledger import Ignore

BOOT_FOLDER = Path(__file__).resolve().parent.parent / "probe" / "startup" / "boot"
SEED_LIMIT = 2**32  # numpy and PYTHONHASHSEED take no more
PARENT_VARIABLE = "_TORCH_TUI_PARENT"  # in what a launcher's scripts start; see `seeds.py`


def draw_seed(launched: bool) -> int:
    """For a launcher it comes from the upper half of the range. That tells `startup/seeds.py` to
    give each script a seed of its own, so that those which would have differed still do."""
    half = SEED_LIMIT // 2
    return secrets.randbelow(half) + (half if launched else 0)


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    argv: list[str]  # [script, ...], ["-m", module, ...], or a launcher's words as they were typed
    seed: int
    python: str = sys.executable  # runs a script
    launcher: list[str] | None = None  # the command line that starts `argv`, if that is no script
    sources: tuple[str, ...] = ()  # the files that it is known to run
    wrapper: tuple[str, ...] = ()  # a program that goes before all of it, and becomes it
    variables: Mapping[str, str] | None = None  # in place of our own environment
    command: list[str] = field(default_factory=list)  # the `tui run ...` that repeats it
    device: str | None = None
    max_steps: int | None = None
    trace_step: int | None = None
    gradcheck: bool = False
    nproc: int | None = None  # None: without torchrun
    ignores: tuple[Ignore, ...] = ()
    stop_on: tuple[Severity, ...] = ()  # findings that end the run at once
    first_go: Go | None = None  # None: headless
    pause_on: str | None = None  # "error", "warning", "spike" or "never"; None: the view's default
    wait_s: float | None = None  # how long a headless pause waits for a viewer; None: for ever
    capsules: Literal["auto", "off", "batch", "full"] = "auto"
    capsule_folder: str | None = None
    replay: str | None = None  # the path of a capsule to put in
    ignored_signals: frozenset[int] = frozenset()  # the script starts with these ignored

    @property
    def interactive(self) -> bool:
        return self.first_go is not None

    @property
    def leaves_the_terminal(self) -> bool:
        """Whether the script gets a process group of its own, out of the terminal's reach."""
        return self.interactive or bool(self.nproc)

    def command_line(self) -> list[str]:
        return [*self.wrapper, *(self.launcher or self._python_line())]

    def _python_line(self) -> list[str]:
        if self.nproc is None:
            return [self.python, *self.argv]
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        torchrun.append(f"--nproc-per-node={self.nproc}")
        # `--` keeps torchrun from reading the script's options as abbreviations of its own.
        if self.argv[0] == "-m":
            return [self.python, *torchrun, "--module", "--", *self.argv[1:]]
        return [self.python, *torchrun, "--", *self.argv]

    def environment(self, socket: str, writes_log: str | None) -> dict[str, str]:
        pauses = self.pause_on not in (None, "never")
        settings = Settings(
            socket=socket,
            launched=self.launcher is not None,
            boot_path=[str(BOOT_FOLDER)],
            seed=self.seed,
            device=self.device,
            max_steps=self.max_steps,
            trace_step=self.trace_step,
            gradcheck=self.gradcheck,
            await_verdicts=self.interactive or bool(self.stop_on) or pauses,
            writes_log=writes_log,
            capsules=self.capsules,
            capsule_folder=self.capsule_folder,
            replay=self.replay,
        )
        variables = os.environ if self.variables is None else self.variables
        paths = [str(BOOT_FOLDER), variables.get("PYTHONPATH")]
        return {
            # It is there if this run is inside another, whose scripts' seeds are not ours.
            **{name: value for name, value in variables.items() if name != PARENT_VARIABLE},
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            SETTINGS_VARIABLE: json.dumps(settings.as_dict()),
        }
