"""Tells the options of `tui run` from the script's own, which belong after `--`."""

import shlex

import click

from .errors import Refusal, closest

SCRIPT_ARGUMENTS = "tui.script_arguments"  # a key of `Context.meta`


class ScriptCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ours, strays = self._sort(ctx, args[:split])
        script_arguments = args[split + 1 :]
        if strays:
            raise Refusal(self._correction(ctx, ours, strays, script_arguments))
        ctx.meta[SCRIPT_ARGUMENTS] = script_arguments
        return super().parse_args(ctx, ours)

    def _options(self, ctx: click.Context) -> dict[str, click.Option]:
        options = (param for param in self.get_params(ctx) if isinstance(param, click.Option))
        return {name: option for option in options for name in option.opts}

    def _sort(self, ctx: click.Context, args: list[str]) -> tuple[list[str], list[str]]:
        options, words = self._options(ctx), iter(args)
        ours: list[str] = []
        strays: list[str] = []
        has_script = False
        for word in words:
            name, equals, _ = word.partition("=")
            if name in options and not (name == "-m" and has_script):
                has_script |= name == "-m"
                ours.append(word)
                if not options[name].is_flag and not equals:
                    ours.extend(value for value in [next(words, None)] if value is not None)
            elif has_script or word.startswith("-") or _is_value_of(strays, word):
                strays.append(word)
            else:
                has_script = True
                ours.append(word)
        return ours, strays

    def _correction(
        self, ctx: click.Context, ours: list[str], strays: list[str], script_arguments: list[str]
    ) -> str:
        stray = strays[0].partition("=")[0]
        problem = f"unexpected argument {strays[0]!r}"
        if stray.startswith("-"):
            near = closest(stray, self._options(ctx))
            problem = f"unknown option {stray}" + (f" (did you mean {near}?)" if near else "")
        corrected = shlex.join(["tui", "run", *ours, "--", *strays, *script_arguments])
        return f"{problem}. The script's own arguments go after --: {corrected}"


def _is_value_of(strays: list[str], word: str) -> bool:
    """As 3e-4 is in `tui run --lr 3e-4 train.py`."""
    return bool(strays) and strays[-1].startswith("-") and not word.endswith(".py")
