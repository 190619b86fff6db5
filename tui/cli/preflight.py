"""What `tui run` checks before it starts the script."""

import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from engine.runner.plan import BOOT_FOLDER

from .errors import Refusal

_DEVICES = BOOT_FOLDER.parent / "devices.py"


def working_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise Refusal("the working folder no longer exists") from None


def check_device(device: str, nproc: int | None, python: str | None) -> None:
    """Asks the torch of the script's `python`. Under a launcher, each probe asks its own."""
    match = re.fullmatch(r"cpu|auto|mps|cuda(?::(0|[1-9][0-9]{0,3}))?", device)
    if not match:
        raise Refusal(f"--device {device}: choose cpu, cuda, cuda:N, mps or auto")
    if match[1] and (nproc or 1) > 1:
        raise Refusal(
            f"--device {device} would put all {nproc} ranks on one GPU. Use --device cuda, and "
            "choose among the GPUs with CUDA_VISIBLE_DEVICES"
        )
    if python is None or device in ("cpu", "auto"):
        return
    command = [python, str(_DEVICES), device, str(nproc or 1)]
    asked = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if asked.returncode:
        why = asked.stderr.strip().rpartition("\n")[2]
        raise Refusal(f"--device {device}: torch could not look for it ({why})")
    if why := "".join(asked.stdout.splitlines()[-1:]):
        raise Refusal(why)


def check_outputs(outputs: dict[str, str | None], scripts: Sequence[str]) -> None:
    """Refuse now what would otherwise fail after a long run. `outputs` has a path by option."""
    taken = {os.path.realpath(script): "the script" for script in scripts}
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
    existed = os.path.exists(path)
    try:
        if Path(path).is_fifo():  # opening and closing it would end its reader
            return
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
