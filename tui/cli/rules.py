"""`tui rules`. Run as a module, it prints docs/rules.md."""

import inspect
import sys

import click

from engine.rules import BY_SYMPTOM, RULES
from engine.rules.base import Rule

from .errors import Refusal, suggestion

PAGE_INTRODUCTION = """\
# Rules

<!-- Generated from engine/rules/ by `python -m tui.cli.rules > docs/rules.md`. -->

A rule reads a run's records and reports findings. `tui rules` lists the rules, and
`tui rules non-finite` explains one. An error makes the exit status 1; a warning does so only with
`--fail-on warning`. To silence a rule, see [Silencing a rule](running.md#silencing-a-rule).

A trend that may yet end, such as a plateau, is only a *suspicion* while the run goes on. The
dashboard lists it, and it pauses and fails nothing. It becomes a finding if it holds at the end.
"""


@click.command()
@click.argument("rule", required=False)
def command(rule: str | None) -> None:
    """List the rules by symptom, or explain RULE."""
    by_name = {kind.name: kind for kind in RULES}
    if rule is None:
        formatter = click.HelpFormatter()
        width = max(map(len, by_name))
        for symptom, kinds in BY_SYMPTOM.items():
            with formatter.section(symptom):
                rows = [(f"{k.severity:7}  {k.name:{width}}", k.summary) for k in kinds]
                formatter.write_dl(rows)
        click.echo(formatter.getvalue())
        click.echo("`tui rules RULE` explains one; `tui run --ignore RULE[:GLOB]` silences it.")
    elif rule not in by_name:
        raise Refusal(f"no rule is called {rule!r}. {suggestion(rule, by_name)}")
    elif sys.stdout.isatty():
        from rich.console import Console
        from rich.markdown import Markdown

        Console().print(Markdown(_section(by_name[rule])), width=100)
    else:
        click.echo(_section(by_name[rule]), nl=False)


def page() -> str:
    rows = [
        f"| {symptom * (at == 0)} | [`{k.name}`](#{k.name}) | {k.severity} | {k.summary} |\n"
        for symptom, kinds in BY_SYMPTOM.items()
        for at, k in enumerate(kinds)
    ]
    table = "| Symptom | Rule | Severity | Says that |\n|---|---|---|---|\n" + "".join(rows)
    return "\n".join([PAGE_INTRODUCTION, table, *map(_section, RULES)])


def _section(kind: type[Rule]) -> str:
    lead = f"{kind.severity.capitalize()}. Says that {kind.summary.rstrip('.')}."
    return f"## {kind.name}\n\n{lead}\n\n{inspect.cleandoc(kind.explanation).strip()}\n"


if __name__ == "__main__":
    click.echo(page(), nl=False)
