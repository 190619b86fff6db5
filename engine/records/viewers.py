"""What a live run tells its viewers alone. No recording or report holds these."""

from .base import Record


class Attached(Record):
    """The first that an attached viewer gets. The past is in the recording, up to that size."""

    recording: str | None = None
    size_bytes: int = 0


class Seat(Record):
    """What this viewer may do. One viewer drives, and the others look."""

    drives: bool = True
    other_driver: str = ""  # as that viewer has named itself
    is_attached: bool = False  # it has not started the run, and has no way to the script's stdin


class Notice(Record):
    """A line for the top of the screen."""

    text: str
