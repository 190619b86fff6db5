"""How the commands that read a recording tell the user what is wrong with it."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

import click

from engine.recording import Recording, RecordingError

from ..text import clean
from .errors import Refusal


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turns an unreadable recording, or output that cannot be written, into one line."""
    try:
        yield
        if sys.stdout:  # None after `>&-`, which does not hinder a replay
            sys.stdout.flush()
    except RecordingError as error:
        raise Refusal(str(error)) from None
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:  # Python's own last flush would fail too, and say so
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # as after `| head`
            sys.exit(128 + signal.SIGPIPE)
        raise Refusal(f"{error.filename or 'cannot write'}: {error.strerror}") from None


def tell_notices(recording: Recording) -> None:
    for notice in recording.notices():
        click.echo(f"tui: {clean(notice)}", err=True)
