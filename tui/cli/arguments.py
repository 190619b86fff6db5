"""Tells the options of `tui run` from the script's own, which belong after `--`."""

import shlex
from collections.abc import Collection
from dataclasses import dataclass

import click

from engine.runner.redaction import Redactor

from .errors import Refusal, closest
from .targets import launch_words

COMMAND_LINE = "tui.command_line"  # a key of `Context.meta`


@dataclass(frozen=True)
class CommandLine:
    leading: list[list[str]]  # our options before the script's name, each with its value
    script: list[str]  # its name, "-m" and a module, or a command with its own words
    trailing: list[list[str]]  # and those after it
    script_arguments: list[str] | None  # None if there is no `--`

    @property
    def ours(self) -> list[str]:
        return _joined([*self.leading, self.script, *self.trailing])

    def refuse_if_ambiguous(self, declared: Collection[str]) -> None:
        """`declared` are the script's own options. A `--` says that the user knows the rule."""
        both = [words for words in self.trailing if words[0].partition("=")[0] in declared]
        if not both or self.script_arguments is not None:
            return
        others = _joined([words for words in self.trailing if words not in both])
        before, clashing = _joined(self.leading), _joined(both)
        names = " and ".join(dict.fromkeys(words[0].partition("=")[0] for words in both))
        raise Refusal(
            f"both tui and the script take {names}. "
            f"For the script: {_shown([*before, *self.script, *others, '--', *clashing])} ; "
            f"for tui: {_shown([*before, *clashing, *self.script, *others])}"
        )


class ScriptCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        script_arguments = args[split + 1 :] if "--" in args else None
        line, strays = self._sort(ctx, args[:split], script_arguments)
        if strays:
            raise Refusal(self._correction(ctx, line, strays))
        ctx.meta[COMMAND_LINE] = line
        name = line.script[: 2 if line.script[:1] == ["-m"] else 1]
        return super().parse_args(ctx, _joined([*line.leading, name, *line.trailing]))

    def _options(self, ctx: click.Context) -> dict[str, click.Option]:
        options = (param for param in self.get_params(ctx) if isinstance(param, click.Option))
        return {name: option for option in options for name in option.opts}

    def _sort(
        self, ctx: click.Context, args: list[str], script_arguments: list[str] | None
    ) -> tuple[CommandLine, list[str]]:
        options, words = self._options(ctx), iter(args)
        line = CommandLine([], [], [], script_arguments)
        strays: list[str] = []
        for word in words:
            name, equals, _ = word.partition("=")
            if name in options and not (name == "-m" and line.script):
                given = [word]
                if not options[name].is_flag and not equals:
                    given.extend(value for value in [next(words, None)] if value is not None)
                if name == "-m":
                    line.script.extend(given)
                else:
                    (line.trailing if line.script else line.leading).append(given)
            elif line.script and not strays and launch_words(line.script[0]):
                line.script.append(word)
            elif line.script or word.startswith("-") or _is_value_of(strays, word):
                strays.append(word)
            else:
                line.script.append(word)
        return line, strays

    def _correction(self, ctx: click.Context, line: CommandLine, strays: list[str]) -> str:
        stray = strays[0].partition("=")[0]
        problem = f"unexpected argument {Redactor().arguments(strays)[0]!r}"
        if stray.startswith("-"):
            near = closest(stray, self._options(ctx))
            problem = f"unknown option {stray}" + (f" (did you mean {near}?)" if near else "")
        corrected = _shown([*line.ours, "--", *strays, *(line.script_arguments or ())])
        return f"{problem}. The script's own arguments go after --: {corrected}"


def _joined(groups: list[list[str]]) -> list[str]:
    return [word for group in groups for word in group]


def _shown(words: list[str]) -> str:
    return shlex.join(["tui", "run", *Redactor().arguments(words)])


def _is_value_of(strays: list[str], word: str) -> bool:
    """As 3e-4 is in `tui run --lr 3e-4 train.py`."""
    return bool(strays) and strays[-1].startswith("-") and not word.endswith(".py")
