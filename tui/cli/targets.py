"""What `tui run` is to start: a script, a scenario, a module or any other command."""

import ast
import glob
import os
import re
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from engine.runner.excerpts import read_source

from .errors import Refusal, closest
from .scenarios import bundled

_PYTHONS_FILES = (".py", ".pyw", ".pyc", ".pyz", ".zip")
_SHELLS_FILES = (".sh", ".bash", ".slurm", ".sbatch")
# How compiled programs begin, on Linux and on macOS.
_EXECUTABLES = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SOURCE_FILE = re.compile(r"(?<![\w./-])[\w./-]+\.(?:py|sh)\b")
MAX_SOURCES = 20


@dataclass(frozen=True)
class Target:
    """`RunPlan` describes its fields."""

    argv: list[str]
    launcher: list[str] | None = None
    sources: tuple[str, ...] = ()


def find_target(words: Sequence[str]) -> Target:
    """`words` are what to run and its arguments, as in `tui run -- WORDS`."""
    first, *arguments = words
    if first == "-m" and arguments:
        return Target([*words])
    if start := launch_words(first):
        return Target([*words], [*start, *arguments], _sources(words))
    script = _find_script(first)
    return Target([script, *arguments], sources=(script,))


def launch_words(word: str) -> list[str] | None:
    """What starts it, if it is a command and no Python script or scenario."""
    if word.endswith(_PYTHONS_FILES) or word.startswith("-"):
        return None
    if os.path.isfile(word):
        return _start_of_file(word)
    if _runnable(word) or word in bundled():
        return None
    if _ASSIGNMENT.match(word):
        return ["env", word]
    return [word] if shutil.which(word) else None


def _start_of_file(path: str) -> list[str] | None:
    """A shell script named like one needs neither its x bit nor a `#!` line."""
    try:
        with open(path, "rb") as file:
            head = file.readline(256)
    except OSError:
        return None  # `_find_script` says why
    if head.startswith(_EXECUTABLES):
        if not os.access(path, os.X_OK):
            raise Refusal(f"cannot run {path}: permission denied")
        return [os.path.join(os.curdir, path) if os.sep not in path else path]
    program = os.fsdecode(head[2:]).strip().split(maxsplit=1) if head.startswith(b"#!") else []
    if not program:
        is_executable = os.access(path, os.X_OK) and not Path(path).suffix
        is_shell = path.endswith(_SHELLS_FILES) or (is_executable and not _is_python(path))
        return [shutil.which("bash") or "/bin/sh", path] if is_shell else None
    # A tool such as bin/accelerate names the Python of its own environment.
    is_tool = os.path.dirname(program[0]) == os.path.dirname(os.path.abspath(path))
    if "python" in " ".join(program) and not is_tool:
        return None
    if not (os.path.isfile(program[0]) and os.access(program[0], os.X_OK)):
        raise Refusal(f"cannot run {path}: its first line names {program[0]}, which is not there")
    return [*program, path]


def _is_python(path: str) -> bool:
    """That it parses is not enough: so does `ls -l`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(Path(path).read_bytes())))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return any(isinstance(node, ast.Import | ast.ImportFrom | ast.Call) for node in nodes)


def _sources(words: Sequence[str]) -> tuple[str, ...]:
    """The files that the command names, and those that its shell scripts name in their turn."""
    found = [*filter(os.path.isfile, [words[0], *_SOURCE_FILE.findall(" ".join(words))])]
    for path in found:  # the list grows as it is walked
        named = [] if path.endswith(".py") else _SOURCE_FILE.findall(read_source(path) or "")
        new = [name for name in dict.fromkeys(named) if name not in found and os.path.isfile(name)]
        found += new[: max(MAX_SOURCES - len(found), 0)]
    return tuple(dict.fromkeys(found))


def _find_script(target: str) -> str:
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
    if " " in target and launch_words("".join(target.split()[:1])):
        return "the command is in quotes. Leave them out, or write: tui run -- sh -c 'COMMAND'"
    folder, name = os.path.split(target)
    files = (file for kind in ("*.py", "*.sh") for file in glob.glob(kind, root_dir=folder or "."))
    near = closest(name, files)
    near = os.path.join(folder, near) if near else closest(name.removesuffix(".py"), scenarios)
    hint = f". Did you mean {near!r}?" if near else ""
    if folder or "." in name:
        return f"no such file: {target}{hint}"
    return (
        f"no command, file or scenario is called {target!r}{hint or '.'} "
        f"Scenarios: {', '.join(scenarios)}"
    )
