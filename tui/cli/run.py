"""`tui run`: its options, and the plan that they make."""

import math
import sys
from pathlib import Path
from typing import Any

import click

from engine.conditions import ConditionError, parse_condition
from engine.records.commands import Go
from engine.runner.controls import MAX_STEP
from engine.runner.plan import SEED_LIMIT, RunPlan, draw_seed

from ..config import load_config, parse_gates, parse_ignore
from ..reports.outcome import FAILING
from . import preflight
from .arguments import COMMAND_LINE, ScriptCommand
from .declared_options import declared_options, options_of_command
from .errors import Refusal
from .interpreter import python_with_torch
from .outputs import Outputs
from .supervisor import Supervisor
from .targets import Target, find_target

STEP = {"type": click.IntRange(0, MAX_STEP), "metavar": "N"}
COUNT = {"type": click.IntRange(1, MAX_STEP), "metavar": "N"}
SECONDS = {"type": click.FloatRange(0, MAX_STEP), "metavar": "SECONDS"}
PAUSE_ON = ("error", "warning", "spike", "never")
CAPSULES = ("off", "batch", "full")
GATE = {"metavar": "CONDITION", "multiple": True}
# Those that change what the script computes or what is found, for the command that repeats a run.
REPEATED_OPTIONS = ("device", "nproc", "max_steps", "seed")


class _Option(click.Option):
    def get_help_extra(self, ctx: click.Context) -> Any:
        return {}  # ranges such as 0<=x<=4611686018427387904 help nobody


def option(*names: str, **settings: Any) -> Any:
    return click.option(*names, cls=_Option, **settings)


@click.command(cls=ScriptCommand, options_metavar="[OPTIONS]")
@click.argument(
    "script", required=False, metavar="SCRIPT|SCENARIO|-m MODULE [-- ARGUMENTS] | -- COMMAND"
)
@option("-m", "module", metavar="MODULE", help="Run a module, as `python -m` does.")
@option("--headless", is_flag=True, help="Log lines, no dashboard. Implied without a terminal.")
@option("--device", metavar="cpu|cuda[:N]|mps|auto", help="Send the script's CUDA work there.")
@option("--play", is_flag=True, help="Start running, instead of pausing after the first step.")
@option("--break-at", **STEP, help="Pause after step N.")
@option("--break-when", metavar="CONDITION", help="Pause when, say, 'grad_norm > 10'.")
@option("--pause-on", type=click.Choice(PAUSE_ON), help="Pause there; headless, for `tui attach`.")
@option("--wait", **SECONDS, help="Go on if nobody attaches to a headless pause in this time.")
@option("--max-steps", **COUNT, help="Stop the script after N steps.")
@option("--seed", type=click.IntRange(0, SEED_LIMIT - 1), metavar="N", help="Seed the generators.")
@option("--nproc", **COUNT, help="Launch N ranks through torchrun.")
@option("--trace-step", **STEP, help="Trace every op of step N, for the exact origin of a NaN.")
@option("--gradcheck", is_flag=True, help="Check each custom autograd.Function on real inputs.")
@option("--format", type=click.Choice(["text", "jsonl", "github"]), help="Of headless output.")
@option("--every", **COUNT, help="Log progress every N steps.")
@option("--report", metavar="FILE", help="Write a JSON report.")
@option("--junit", metavar="FILE", help="Write JUnit XML.")
@option("--record", metavar="FILE|DIR/", help="Keep the recording there.")
@option("--force", is_flag=True, help="Let --record replace a file.")
@option("--capsules", type=click.Choice(CAPSULES), help="What to keep of a step, for `tui replay`.")
@option("--fail-on", type=click.Choice(list(FAILING)), help="What makes the exit status 1 (error).")
@option("--fail-when", **GATE, help="Exit with 1 if it ever holds: 'loss > 5'.")
@option("--expect", **GATE, help="Exit with 1 unless it holds at the end: 'eval_loss < 4.5'.")
@option("--fail-fast", is_flag=True, help="Stop at the first finding or gate that fails the run.")
@option("--notify", metavar="COMMAND", help="Run at each new finding and the end. JSON on stdin.")
@option("--ignore", metavar="RULE[:GLOB]", multiple=True, help="Silence a rule. Repeatable.")
@click.pass_context
def command(ctx: click.Context, **options: Any) -> None:
    """Run a training script as it is, watch it, and say what is wrong.

    The script's own arguments go after --, as in: tui run train.py --play -- --lr 3e-4

    So does any command that starts training: tui run --headless -- accelerate launch train.py
    """
    folder = preflight.working_folder()
    line = ctx.meta[COMMAND_LINE]
    words = [*line.script, *(line.script_arguments or ())]
    if not words:
        raise Refusal("give a script, a scenario or a command. To try one: tui run accum")
    target = find_target(words)
    declared = _declared(target) if line.script and not line.script_arguments else set()
    line.refuse_if_ambiguous(declared)
    if target.launcher and options["nproc"]:
        raise Refusal("--nproc needs a Python script. A command's own options go after --")
    is_own_file = words[0] in target.sources
    config = load_config(folder, *[Path(words[0]).resolve().parent] * is_own_file)
    ignores = [parse_ignore(text, "--ignore") for text in options["ignore"]]
    fail_on = options["fail_on"] or config.fail_on
    gates = parse_gates({"fail-when": options["fail_when"], "expect": options["expect"]})
    if options["notify"] is not None and not options["notify"].strip():
        raise Refusal("--notify needs a command, such as 'cat >> events.jsonl'")
    if options["wait"] is not None and math.isnan(options["wait"]):
        raise Refusal("--wait needs a number of seconds")
    first_go = _first_go(options)
    files = {f"--{name}": options[name] for name in ("record", "report", "junit")}
    preflight.check_outputs(files, target.sources)
    python = None if target.launcher else python_with_torch()
    if options["device"] is not None:
        preflight.check_device(options["device"], options["nproc"], python)
    if options["seed"] is None:  # the run is as random as under python, yet can be repeated
        options["seed"] = draw_seed(launched=python is None)

    headless = (
        options["headless"]
        or options["format"] in ("jsonl", "github")
        or not preflight.on_terminal()
    )
    if headless and options["wait"] is not None and options["pause_on"] is None:
        raise Refusal("--wait needs --pause-on, as in: --pause-on error --wait 3600")
    plan = RunPlan(
        **vars(target),
        python=python or sys.executable,
        seed=options["seed"],
        command=_repeat_command(words, python is None, options, declared),
        device=options["device"],
        max_steps=options["max_steps"],
        trace_step=options["trace_step"],
        gradcheck=options["gradcheck"],
        nproc=options["nproc"],
        ignores=(*config.ignores, *ignores),
        stop_on=FAILING[fail_on] if options["fail_fast"] else (),
        first_go=None if headless else first_go,
        pause_on=options["pause_on"],
        wait_s=options["wait"],
        capsules=options["capsules"] or "auto",
    )
    notes = [config.warning] if config.warning else []
    if headless and (options["break_at"] is not None or options["break_when"]):
        notes.append(
            "--break-at and --break-when need the dashboard. "
            "A headless run pauses only with --pause-on"
        )
    names = ("format", "every", "report", "junit", "record", "force", "fail_fast", "notify")
    given = {name: options[name] for name in names}
    outputs = Outputs(fail_on=fail_on, gates=(*config.gates, *gates), **given)
    sys.exit(Supervisor(plan, outputs, notes).run())


def _first_go(options: dict[str, Any]) -> Go:
    step, condition = options["break_at"], options["break_when"]
    pauses = options["pause_on"] != "never"
    if condition is not None:
        try:
            parse_condition(condition)
        except ConditionError as error:
            raise Refusal(f"--break-when: {error}") from None
    elif step is None and pauses and not options["play"]:
        step = 0
    return Go(step=step, condition=condition, script_pauses=pauses)


def _declared(target: Target) -> set[str]:
    if target.launcher:
        return options_of_command(target.argv, target.sources)
    return declared_options(target.argv)


def _repeat_command(
    typed: list[str], is_command: bool, options: dict[str, Any], declared: set[str]
) -> list[str]:
    """More options can be put before its first `--`, or at its end if it has none."""
    name_length = 0 if is_command else 2 if typed[0] == "-m" else 1
    words, rest = ["tui", "run", *typed[:name_length]], typed[name_length:]
    words += [f"--{flag}" for flag in ("headless", "gradcheck") if options[flag]]
    for name in REPEATED_OPTIONS:
        if options[name] is not None:
            words += [f"--{name.replace('_', '-')}", str(options[name])]
    for text in options["ignore"]:
        words += ["--ignore", text]
    is_ambiguous = not declared.isdisjoint(words)
    return [*words, "--", *rest] if rest or is_ambiguous else words
