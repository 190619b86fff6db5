"""`tui export`. To add a format, write a file that defines `export`, and list it here."""

from collections.abc import Callable, Iterator
from typing import BinaryIO

from engine.records.base import Record

Read = Callable[[], Iterator[Record]]  # reads the run from its start, at each call
Export = Callable[[Read, BinaryIO], None]

# The file that a format writes, if it is given a folder.
FORMATS = {"jsonl": None, "csv": None, "tensorboard": "events.out.tfevents.{time}.torch-tui"}
