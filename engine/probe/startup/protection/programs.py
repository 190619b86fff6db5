"""Deals with the programs that a script starts, which know nothing of the shadow.

Plain `rm`, `mkdir`, `touch`, `cp` and `mv` are done in Python instead. Where the kernel guards the
files, any other program may run, and fails if it writes. Elsewhere it must be known to be harmless.
"""

import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ....python_options import isolating_option
from .shadow import Shadow
from .wrapping import refusal, wrap

Commands = list[list[str]] | None  # the words of each; None for shell code that is not so simple

_ONLY_READ = """cat df du echo false file free grep head hostname id ls lscpu nproc nvidia-smi ps
    pwd rocm-smi sleep sw_vers sysctl tail true uname wc which whoami"""
_GIT_READS = (
    "cat-file",
    "describe",
    "diff",
    "log",
    "ls-files",
    "rev-parse",
    "show",
    "status",
    "version",
)
_COMPILERS = re.compile(r"(.*-)?(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|nvcc|ptxas)(-\d+)?")
_OUR_VARIABLES = ("PYTHONPATH", "TORCH_TUI_SETTINGS", "TORCH_TUI_PROTECTION")
_SHELL_SYNTAX = re.compile(r"[<>|`(){}\n#]|(?<!&)&(?!&)|\$")
# The short options of each that change nothing here, or that `_do` acts on.
_DONE_IN_PYTHON = {"rm": "rRfv", "mkdir": "pv", "touch": "", "cp": "rRafpv", "mv": "fv"}


def redirect_programs(shadow: Shadow, is_guarded: bool) -> None:
    boot = os.environ.get("PYTHONPATH", "").split(os.pathsep)[0]

    def check(commands: Commands, environment: Any) -> None:
        is_booted = all(name in environment for name in _OUR_VARIABLES)
        is_booted = is_booted and boot in environment["PYTHONPATH"].split(os.pathsep)
        if not (commands and all(_is_harmless(words, shadow, is_booted) for words in commands)):
            name = commands[0][0] if commands else "a shell"
            raise refusal(f"run {name} here, where nothing could keep it from changing your files")

    def replacement(commands: Commands, cwd: Any, environment: Any) -> str | None:
        """The program to run instead, if any."""
        if commands and all(map(_can_be_done, commands)):
            return "true" if [_do(words, cwd) for words in commands][-1] else "false"
        if not is_guarded:
            check(commands, environment)
        return None

    def system(real: Callable[..., int], command: Any) -> int:
        try:
            return real(replacement(_commands(["sh", "-c", command]), None, os.environ) or command)
        except PermissionError:
            return 126 << 8

    def popen(real: Callable[..., None], self: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
        words = [args] if isinstance(args, str | bytes | os.PathLike) else (args := list(args))
        commands = _commands(["sh", "-c", *words] if kwargs.get("shell") else words)
        environment = os.environ if kwargs.get("env") is None else kwargs["env"]
        if instead := replacement(commands, kwargs.get("cwd"), environment):
            args = [instead]
        elif kwargs.get("cwd") is not None:
            kwargs["cwd"] = shadow.to_enter(kwargs["cwd"])
        real(self, args, *rest, **kwargs)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("os.exec", "os.posix_spawn"):
            check(_commands(arguments[1]), arguments[2] or os.environ)

    os.environ["GIT_OPTIONAL_LOCKS"] = "0"  # or `git status` would rewrite the index
    wrap("os", "system", system)
    wrap("subprocess", "Popen.__init__", popen)
    if not is_guarded:
        sys.addaudithook(audit)


def _commands(command_line: Sequence[Any]) -> Commands:
    import shlex

    words = list(map(os.fsdecode, command_line))
    if not (words[2:] and os.path.basename(words[0]) in ("sh", "bash") and words[1] == "-c"):
        return [words]
    code = re.sub(r"\d?> *(/dev/null|&\d)", "", words[2])
    if _SHELL_SYNTAX.search(code):
        return None
    lexer = shlex.shlex(code, posix=True, punctuation_chars=";&")
    lexer.whitespace_split = True
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word in (";", "&&"):
                commands.append([])
            else:
                commands[-1] += _expand(os.path.expanduser(word))
    except ValueError:
        return None
    return list(filter(None, commands))


def _expand(word: str) -> list[str]:
    import glob

    return sorted(glob.glob(word)) or [word]


def _is_harmless(words: list[str], shadow: Shadow, is_booted: bool) -> bool:
    name, arguments = os.path.basename(words[0]), words[1:]
    if _is_this_python(words[0]):  # it protects itself, unless it is told to skip our start-up
        return is_booted and not isolating_option(arguments)
    if name == "git":
        writes = any(word.startswith("--output") for word in arguments)
        return not writes and any(word in _GIT_READS for word in arguments[:1])
    if _COMPILERS.fullmatch(name) and "-o" in arguments[:-1]:  # as Triton builds its kernels
        return shadow.is_ours(os.path.normpath(arguments[arguments.index("-o") + 1]))
    return (
        name in _ONLY_READ.split()
        or arguments == ["--version"]
        or words[-2:] == ["/sbin/ldconfig", "-p"]
    )


def _is_this_python(program: str) -> bool:
    """Another might be too old for our start-up."""
    import shutil

    return os.path.realpath(shutil.which(program) or program) == os.path.realpath(sys.executable)


def _can_be_done(words: list[str]) -> bool:
    known = _DONE_IN_PYTHON.get(os.path.basename(words[0]))
    return known is not None and set(_options(words)) <= set(known)


def _options(words: list[str]) -> str:
    return "".join(word[1:] for word in words[1:] if word.startswith("-"))


def _do(words: list[str], cwd: Any) -> bool:
    """Whether it went well."""
    import shutil

    name, options = os.path.basename(words[0]), _options(words)
    paths = [os.path.join(cwd or "", word) for word in words[1:] if not word.startswith("-")]
    try:
        for path in paths[:-1] if name in ("cp", "mv") else paths:
            is_folder = os.path.isdir(path) and not os.path.islink(path)
            if name == "mkdir":
                os.makedirs(path, exist_ok="p" in options)
            elif name == "touch":
                open(path, "a").close()
            elif name == "mv":
                shutil.move(path, paths[-1])
            elif name == "cp":
                inside = os.path.join(paths[-1], os.path.basename(path.rstrip("/")))
                target = inside if os.path.isdir(paths[-1]) else paths[-1]
                if is_folder:
                    shutil.copytree(path, target, dirs_exist_ok=True)
                else:
                    shutil.copy(path, target)
            elif is_folder and "r" in options.lower():
                shutil.rmtree(path)
            elif os.path.lexists(path) or "f" not in options:
                os.unlink(path)
    except OSError as error:
        print(f"{name}: {error}", file=sys.stderr)
        return False
    return True
