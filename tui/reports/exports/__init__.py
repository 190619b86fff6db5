"""`tui export`. To add a format, write a module that defines `export`, and list it here."""

from collections.abc import Callable, Iterator
from typing import BinaryIO

from engine.history import History
from engine.recording import Recording
from engine.records.base import Record

# The file that a format writes, if it is given a folder.
FORMATS = {
    "html": None,
    "jsonl": None,
    "csv": None,
    "tensorboard": "events.out.tfevents.{time}.torch-tui",
}


class Run:
    """A recording that is read from its start at each call."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording  # as last read, so it knows what is amiss with its files

    def records(self) -> Iterator[Record]:
        self.recording = self.recording.again()
        return self.recording.records()

    def history(self) -> History:
        """A single file is read from its summaries. Comparing ranks takes all their records."""
        if len(self.recording.paths) == 1:
            self.recording = self.recording.again()
            history = self.recording.load()
            self.recording.stop.set()  # one file leaves nothing to compare in the background
            return history
        history = History()
        for record in self.records():
            history.feed(record)
        for notice in self.recording.notices():
            history.add_notice(notice)
        return history


Export = Callable[[Run, BinaryIO], None]
