"""Wrong usage and unreadable files: one clear line, and exit status 2."""

from collections.abc import Iterable
from typing import IO, Any

import click

from ..text import clean


class Refusal(click.ClickException):
    exit_code = 2

    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(f"tui: {clean(self.message)}", file=file, err=True)


def closest(word: str, choices: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(word.lower(), list(choices), n=1, cutoff=0.7)), None)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest choice, or else with all of them."""
    known = list(choices)
    near = closest(word, known)
    return f"Did you mean {near!r}?" if near else f"Choose from: {', '.join(known)}."
