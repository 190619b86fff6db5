"""`tui replay`: runs a kept step again, traced, and says what came of it."""

import os
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from engine.recording.folders import state_folder
from engine.records.commands import Go
from engine.rules.wording.commands import trace_command
from engine.runner.plan import RunPlan
from engine.runner.protection import WAYS, Protection, Way, runs_our_start_up
from engine.runner.written_files import written_between

from ..config import load_config
from ..reports.replay_verdict import ReplayResult, verdict
from ..reports.text import TextLog, wants_colour
from . import preflight
from .errors import Refusal
from .outputs import Outputs
from .replay_plan import changes_arguments, replay_plan
from .replay_source import Source, find_source
from .run import STEP, option
from .supervisor import Supervisor

_TYPED = "tui.typed_command"  # a key of `Context.meta`
_PROTECTED = {
    "overlay": "your files are protected: the script's changes go to an overlay that is discarded",
    "read-only": "your files are protected: Python's changes are discarded, and others refused",
    "python": "your files are protected from Python, torch and other programs, but this system "
    "cannot stop an unknown library that writes from native code",
}


class _ReplayCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta[_TYPED] = args[split + 1 :]
        return super().parse_args(ctx, args[:split])


@click.command(cls=_ReplayCommand)
@click.argument("path", required=False, type=Path, metavar="[RECORDING|CAPSULE] [-- COMMAND]")
@option("--step", **STEP, help="The step to replay, if not the first error's.")
@option("--headless", is_flag=True, help="Log lines, no dashboard. Implied without a terminal.")
@option("--report", metavar="FILE", help="Write a JSON report.")
@option("--device", metavar="cpu|cuda[:N]|mps|auto", help="Send the script's CUDA work there.")
@option("--fresh", is_flag=True, help="Hide from the script the files that the run wrote.")
@option("--allow-uploads", is_flag=True, help="Let the script send HTTP POST, PUT and the like.")
@option("--no-overlay", is_flag=True, help="Protect the files without a mount namespace.")
@click.pass_context
def command(ctx: click.Context, path: Path | None, **options: Any) -> None:
    """Run the step that went wrong again, traced: the latest run's by default.

    It takes the script's start-up and one step, changes none of your files, and starts no run in a
    tracker. Edit the script and replay again to see whether that cures the step. A COMMAND stands
    in for the run's own, as in: tui replay copied.capsule -- train.py --data ~/data
    """
    report = preflight.working_folder() / options["report"] if options["report"] else None
    source = find_source(path, options["step"])
    plan = replay_plan(source, ctx.meta[_TYPED], options["device"])
    read = [source.path, *plan.argv[:1], *plan.sources, *source.recordings]
    if report and os.path.realpath(report) in map(os.path.realpath, read):
        raise Refusal(f"--report {report} would overwrite a file that the replay reads")
    preflight.check_outputs({"--report": str(report) if report else None}, [])
    config = load_config(Path.cwd())
    headless = options["headless"] or not preflight.on_terminal()
    first_go = None if headless else Go(script_pauses=True)
    plan = replace(plan, ignores=(*config.ignores, *plan.ignores), first_go=first_go)

    result = ReplayResult(source.header.step, changes_arguments(plan, source.start), report, _say)
    with closing(Protection(plan.argv[1:], WAYS[options["no_overlay"] :])) as protection:
        _introduce(source, plan, protection.way)

        def run(hidden: Sequence[str]) -> None:
            wrapper = protection.wrapper(hidden, options["allow_uploads"])
            _supervise(replace(plan, wrapper=wrapper), result)

        run(_outputs(plan, source) if options["fresh"] else ())
        if result.ended_untrained and not options["fresh"] and (outputs := _outputs(plan, source)):
            why = "the script did not train, perhaps because it found the files that the run wrote"
            _say(f"{why}; trying again without them" if headless else f"{why}: --fresh hides them")
            if headless:
                run(outputs)
    if result.replayed.match == "none" and result.outcome.findings:
        _say("the findings above are from the script's own training, and not from the kept step")
    text, tone = verdict(result.replayed)
    _say(text, "completed" if tone == "good" else tone)
    if not result.is_conclusive or result.lacks_origin:
        again = trace_command(source.repeat, source.step)
        _say(f"to trace step {source.step} in a repeat of the run: {again}")
    sys.exit(result.exit_status(config.fail_on))


def _say(text: str, tone: str = "") -> None:
    colour = wants_colour(sys.stderr.isatty())
    with suppress(OSError):  # the terminal may have gone
        TextLog(lambda line: click.echo(line, err=True), colour=colour).say(text, tone)


def _introduce(source: Source, plan: RunPlan, way: Way) -> None:
    if way == "python" and plan.launcher and not runs_our_start_up(plan.launcher):
        raise Refusal(
            f"nothing on this system could keep {plan.argv[0]} from changing your files. "
            "Name the Python script itself after --"
        )
    header = source.header
    own = f" (its script's step {header.step})" * (header.step != source.step)
    rank = f" of rank {header.rank}" * (header.world_size > 1)
    _say(f"replaying step {source.step}{own}{rank}, in {os.getcwd()}")
    _say(_PROTECTED[way], "warning" * (way == "python"))


def _outputs(plan: RunPlan, source: Source) -> list[str]:
    if not (start := source.start):
        return []
    return written_between(start.started_at, start.ended_at, plan.argv[1:], [str(state_folder())])


def _supervise(plan: RunPlan, result: ReplayResult) -> None:
    """Gates are about a whole run, and `result` writes the report."""
    nothing: dict[str, Any] = dict.fromkeys(
        ("notify", "format", "every", "report", "junit", "record")
    )
    outputs = Outputs(fail_on="error", gates=(), fail_fast=False, force=False, **nothing)
    Supervisor(plan, outputs, [], [result]).run()
