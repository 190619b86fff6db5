"""`tui export`: a recording as a web page, or in a format that other tools read."""

import importlib
import sys
from pathlib import Path

import click

from engine.recording import Recording, is_recording

from ..reports import exports
from .errors import Refusal
from .recording_errors import refusing, tell_notices


@click.command()
@click.argument("path", type=Path, metavar="RECORDING")
@click.option("--to", required=True, type=click.Choice(list(exports.FORMATS)), help="The format.")
@click.option("-o", "output", type=Path, metavar="PATH", help="A file; for tensorboard, a folder.")
def command(path: Path, to: str, output: Path | None) -> None:
    """Convert a recording, or the latest run in a folder. It goes to stdout by default."""
    with refusing():
        recording = Recording(path)
        recording.verify()
        export, run = _exporter(to), exports.Run(recording)
        if output is None or str(output) == "-":
            if exports.FORMATS[to] and sys.stdout.isatty():
                raise Refusal(f"{to} data is not text: give a folder with -o")
            export(run, sys.stdout.buffer)
        else:
            with _destination(output, exports.FORMATS[to], recording).open("wb") as file:
                export(run, file)
        tell_notices(run.recording)


def _exporter(name: str) -> exports.Export:
    try:
        return importlib.import_module(f".{name}", exports.__name__).export
    except ImportError as error:
        raise Refusal(
            f"--to {name} needs a package in tui's own environment ({error}): pip install {name}"
        ) from None


def _destination(output: Path, name_in_folder: str | None, recording: Recording) -> Path:
    if output.is_file():
        if is_recording(output):
            raise Refusal(f"-o {output} would overwrite a recording")
        if name_in_folder:
            raise Refusal(f"-o {output} is a file, and this format needs a folder")
    if name_in_folder:
        output /= name_in_folder.format(time=f"{recording.created_at:.6f}")
    output.parent.mkdir(parents=True, exist_ok=True)
    return output
