"""The viewers of a live run: each gets every record, and one of them drives."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from ..bounded import BoundedDict
from ..records.base import Record, StepRecord
from ..records.commands import Command
from ..records.run import Source
from ..records.viewers import Attached, Notice, Seat
from .attendance import Attendance
from .controls import Ask
from .pipeline import Sink

MAX_STANDING = 64  # of each type
NO_RECORDING = "This run has no recording to read, so its charts begin where you attached."
RANKS_ELSEWHERE = (
    "Other launchers have ranks of this job. While these are paused, those wait in a collective,"
    " and its timeout ends the job."
)

RecordedSoFar = Callable[[], tuple[str, int] | None]  # a file, and its size with every record in it


@dataclass(eq=False)
class Viewer:
    name: str
    send: Sink  # it must not wait
    is_attached: bool = True


class Viewers:
    """A sink. Used on the run's thread alone."""

    def __init__(self, attendance: Attendance) -> None:
        self.driver: Viewer | None = None
        self.recorded_so_far: RecordedSoFar = lambda: None
        self._attendance = attendance
        self._all: list[Viewer] = []
        # What still holds, by type and identity, for a viewer who comes later.
        self._standing: dict[str, dict[Hashable, Record]] = defaultdict(
            lambda: BoundedDict(MAX_STANDING)
        )

    def __call__(self, record: Record) -> None:
        for viewer in self._all:
            viewer.send(record)
        if not isinstance(record, StepRecord):
            identity = record.text if isinstance(record, Notice) else record.identity()
            if identity is not None:
                self._standing[record.TAG][identity] = record

    def join(self, viewer: Viewer, takes_over: bool = False) -> None:
        if viewer.is_attached:
            self._tell_the_past(viewer)
        self._all.append(viewer)
        self._seat(viewer if takes_over else self.driver or viewer)

    def leave(self, viewer: Viewer) -> None:
        """The others do not inherit its seat, since they may have been forgotten in a terminal."""
        if viewer in self._all:
            self._all.remove(viewer)
            self._seat(None if viewer is self.driver else self.driver)

    def take(self, viewer: Viewer, command: Command) -> None:
        only_looks = isinstance(command, Ask) and command.source is None
        if self.driver is None and not only_looks and viewer in self._all:
            self._seat(viewer)
        if only_looks or viewer is self.driver:
            self._attendance.obey(command)

    def _tell_the_past(self, viewer: Viewer) -> None:
        """A recording has only excerpts of the source, and none of the notices."""
        path, size_bytes = self.recorded_so_far() or (None, 0)
        viewer.send(Attached(recording=path, size_bytes=size_bytes))
        if path is None:
            viewer.send(Notice(text=NO_RECORDING))
        for tag, records in self._standing.items():
            if path is None or tag in (Source.TAG, Notice.TAG):
                for record in records.values():
                    viewer.send(record)
        pauses = self._attendance.pauses
        for paused in pauses.paused.values():
            viewer.send(paused)
        if pauses.has_ranks_elsewhere and pauses.step:  # by then all of ours have joined
            viewer.send(Notice(text=RANKS_ELSEWHERE))

    def _seat(self, driver: Viewer | None) -> None:
        self.driver = driver
        for viewer in self._all:
            other = driver.name if driver and driver is not viewer else ""
            drives = viewer is driver
            viewer.send(Seat(drives=drives, other_driver=other, is_attached=viewer.is_attached))
        self._attendance.attend(is_viewed=bool(self._all), is_driven=driver is not None)
