"""`tui scenarios`."""

import ast
from pathlib import Path

import click

_PACKAGE = Path(__file__).resolve().parent.parent


def bundled() -> dict[str, Path]:
    """A wheel has them inside the package, and a checkout beside it."""
    folder = _PACKAGE / "_scenarios"
    if not folder.is_dir():
        folder = _PACKAGE.parent / "scenarios"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


@click.command()
def command() -> None:
    """List the bundled example scripts."""
    scenarios = bundled()
    formatter = click.HelpFormatter()
    formatter.write_dl([(name, _summary(path)) for name, path in scenarios.items()])
    click.echo(formatter.getvalue())
    click.echo("Run one with `tui run NAME`. `tui run NAME --headless -- --help` has its options.")
    for folder in {path.parent for path in scenarios.values()}:
        click.echo(f"They are ordinary scripts, in {folder}")


def _summary(path: Path) -> str:
    docstring = ast.get_docstring(ast.parse(path.read_bytes())) or ""
    return " ".join(docstring.partition("\n\n")[0].split())
