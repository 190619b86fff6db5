"""`tui replay`: runs a kept step again, traced, and says what came of it."""

import os
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from engine.recording.folders import state_folder
from engine.records.commands import Go
from engine.rules.ledger import Ignore
from engine.rules.wording.commands import trace_command
from engine.runner.plan import RunPlan
from engine.runner.protection import WAYS, Protection
from engine.runner.starts import Start, own_start
from engine.runner.written_files import written_between

from ..config import load_config
from ..reports.replay_verdict import ReplayResult, verdict
from ..reports.text import TextLog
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
    tracker. Edit the script and replay again to see whether that cures the step. A COMMAND stands in
    for the run's own, as in: tui replay copied.capsule -- train.py --data ~/data
    """
    report = preflight.working_folder() / options["report"] if options["report"] else None
    source = find_source(path, options["step"])
    start = own_start(source.path)
    step = start.step if start else source.header.step if source.step is None else source.step
    if options["step"] not in (None, step):
        raise Refusal(f"--step {options['step']}: {source.path} holds step {step}")
    plan = replay_plan(source, start, ctx.meta[_TYPED], options["device"])
    if report:
        _check_report(report, [source.path, *plan.argv[:1], *filter(None, [path])])
    config = load_config(Path.cwd())
    ignores = (
        (*config.ignores, *(Ignore(*pair) for pair in start.ignores)) if start else config.ignores
    )
    headless = options["headless"] or not preflight.on_terminal()
    plan = replace(plan, ignores=ignores, first_go=None if headless else Go(script_pauses=True))

    colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    say = TextLog(lambda line: click.echo(line, err=True), colour=colour).say
    result = ReplayResult(plan.trace_step or 0, changes_arguments(plan, start), report, say)
    with closing(Protection(plan.argv[1:], WAYS[options["no_overlay"] :])) as protection:
        if protection.way == "python" and plan.launcher and "python" not in plan.launcher[0]:
            raise Refusal(
                f"nothing here could keep {plan.argv[0]} from changing your files. Name the Python script itself after --"
            )
        say(_introduction(source, step))
        say(_PROTECTED[protection.way], "warning" * (protection.way == "python"))

        def run(hidden: Sequence[str]) -> None:
            wrapper = protection.wrapper(hidden, options["allow_uploads"])
            _supervise(replace(plan, wrapper=wrapper), result)

        run(_outputs(plan, start) if options["fresh"] else ())
        if result.ended_untrained and not options["fresh"] and (outputs := _outputs(plan, start)):
            why = "the script did not train, perhaps because it found the files that the run wrote"
            say(f"{why}; trying again without them" if headless else f"{why}: --fresh hides them")
            if headless:
                run(outputs)
    text, tone = verdict(result.replayed)
    say(text, "completed" if tone == "good" else tone)
    if not result.is_conclusive or result.lacks_origin:
        say(
            f"to trace step {step} in a repeat of the run: {trace_command(_repeat(source, start), step)}"
        )
    sys.exit(result.exit_status(config.fail_on))


def _check_report(report: Path, inputs: list[str | Path]) -> None:
    if os.path.realpath(report) in map(os.path.realpath, inputs):
        raise Refusal(f"--report {report} would overwrite a file that the replay reads")
    preflight.check_outputs({"--report": str(report)}, None)


def _introduction(source: Source, step: int) -> str:
    header = source.header
    own = f" (its script's step {header.step})" * (header.step != step)
    rank = f" of rank {header.rank}" * (header.world_size > 1)
    return f"replaying step {step}{own}{rank}, in {os.getcwd()}"


def _outputs(plan: RunPlan, start: Start | None) -> list[str]:
    if start is None:
        return []
    return written_between(start.started_at, start.ended_at, plan.argv[1:], [str(state_folder())])


def _repeat(source: Source, start: Start | None) -> list[str]:
    words = start.repeat if start else source.run.command if source.run else []
    return words if words[:2] == ["tui", "run"] else []


def _supervise(plan: RunPlan, result: ReplayResult) -> None:
    """Gates are about a whole run, and `result` writes the report."""
    nothing: dict[str, Any] = dict.fromkeys(("notify", "format", "report", "junit", "record"))
    outputs = Outputs(fail_on="error", gates=(), fail_fast=False, force=False, every=0, **nothing)
    Supervisor(plan, outputs, [], [result]).run()
