"""What `tui run` checks before it starts the script."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from .errors import Refusal, closest
from .scenarios import bundled

_COUNT_DEVICES = """
import sys
sys.path[:] = filter(None, sys.path)  # a torch.py in the working folder is not torch
import torch
cuda = sys.argv[1] == "cuda"
print(torch.cuda.device_count() if cuda else int(torch.backends.mps.is_available()))
"""


def working_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise Refusal("the working folder no longer exists") from None


def find_script(target: str) -> str:
    """A path as it was typed, or else that of the scenario of this name."""
    if not _runnable(target):
        scenarios = bundled()
        if target in scenarios:
            return str(scenarios[target])
        raise Refusal(_not_found(target, list(scenarios)))
    if not os.access(target, os.R_OK):
        raise Refusal(f"cannot read {target}: permission denied")
    return target


def _runnable(path: str) -> bool:
    return os.path.exists(os.path.join(path, "__main__.py") if os.path.isdir(path) else path)


def _not_found(target: str, scenarios: list[str]) -> str:
    if os.path.isdir(target):
        return f"{target} is a folder with no __main__.py"
    folder, name = os.path.split(target)
    near = closest(name, (path.name for path in Path(folder).glob("*.py")))
    near = os.path.join(folder, near) if near else closest(name.removesuffix(".py"), scenarios)
    hint = f". Did you mean {near!r}?" if near else ""
    if folder or "." in name:
        return f"no such file: {target}{hint}"
    return (
        f"no file or scenario is called {target!r}{hint or '.'} Scenarios: {', '.join(scenarios)}"
    )


def check_device(device: str, nproc: int | None) -> None:
    match = re.fullmatch(r"cpu|auto|mps|cuda(?::(0|[1-9][0-9]{0,3}))?", device)
    if not match:
        raise Refusal(f"--device {device}: choose cpu, cuda, cuda:N, mps or auto")
    if match[1] and (nproc or 1) > 1:
        raise Refusal(
            f"--device {device} would put all {nproc} ranks on one GPU. Use --device cuda, and "
            "choose among the GPUs with CUDA_VISIBLE_DEVICES"
        )
    kind = device.partition(":")[0]
    if kind in ("cpu", "auto"):
        return
    # torch is asked in a process of its own: ours never imports it.
    command = [sys.executable, "-c", _COUNT_DEVICES, kind]
    asked = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if asked.returncode:
        why = asked.stderr.strip().rpartition("\n")[2]
        raise Refusal(f"--device {device}: torch could not look for it ({why})")
    count = int(asked.stdout.split()[-1])
    needed = int(match[1]) + 1 if match[1] else (nproc or 1) if kind == "cuda" else 1
    if count < needed:
        found = f"only {count}, and this run needs {needed}" if count else f"no {kind} device"
        raise Refusal(f"--device {device} is not available: torch finds {found}. Try --device cpu")


def check_outputs(outputs: dict[str, str | None], script: str | None) -> None:
    """Refuse now what would otherwise fail after a long run. `outputs` has a path by option."""
    taken = {os.path.realpath(script): "the script"} if script else {}
    for option, path in outputs.items():
        if path is None:
            continue
        real = os.path.realpath(path)
        if real in taken and not real.startswith("/dev/"):
            raise Refusal(f"{option} {path} would overwrite {taken[real]}")
        taken[real] = f"the file of {option}"
        if option != "--record":  # the recorder has rules of its own
            _check_writable(option, path)


def _check_writable(option: str, path: str) -> None:
    if Path(path).is_fifo():  # opening and closing it would end its reader
        return
    existed = os.path.exists(path)
    try:
        open(path, "a").close()
        if not existed:
            os.unlink(os.path.realpath(path))
    except OSError as error:
        raise Refusal(f"{option}: cannot write {path}: {error.strerror}") from None


def on_terminal() -> bool:
    """The dashboard reads keys from stdin, and draws on the terminal of stdout and stderr."""
    with suppress(OSError):
        if os.tcgetpgrp(0) not in (0, os.getpgrp()):  # started with `&`: reading would suspend us
            return False
    return all(map(os.isatty, (0, 1, 2))) and os.environ.get("TERM") != "dumb"
