"""The `tui` command. To add a subcommand, write a file that defines `command`, and list it here."""

import importlib
import sys
from typing import Any

import click

from .errors import Refusal, suggestion

# A module is imported only when its command runs, so that `tui --help` is instant.
COMMANDS = {
    "run": "Debug a training script, in the dashboard or headless.",
    "ls": "List runs, the live ones first.",
    "attach": "Open the dashboard on a live run, the latest by default.",
    "open": "Look at a recorded run, the latest by default.",
    "replay": "Run the bad step of a run again, traced, from its capsule.",
    "diff": "Find where two recorded runs part, and why.",
    "export": "Convert a recording to HTML, jsonl, csv or TensorBoard.",
    "rules": "List the rules, or explain one.",
    "scenarios": "List the bundled example scripts.",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            return importlib.import_module(f".{cmd_name}", __name__).command
        if ctx.resilient_parsing:
            return None
        if cmd_name.endswith(".py"):
            raise Refusal(f"no command {cmd_name!r}. To debug it: tui run {cmd_name}")
        raise Refusal(f"no command {cmd_name!r}. {suggestion(cmd_name, COMMANDS)}")

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:  # one line, without click's usage banner
            raise Refusal(error.format_message()) from None
        except KeyboardInterrupt:
            sys.exit(130)


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="torch-tui", message="torch-tui %(version)s")
def cli() -> None:
    """A terminal debugger for PyTorch training. Try: tui run accum"""
