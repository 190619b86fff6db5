"""What is being looked at: the run as of the last frame, and the user's place in it."""

from collections.abc import Callable, Hashable

from engine.history import History
from engine.records.inspection import Evaluation
from engine.records.run import Finding
from engine.records.setup import Setup
from engine.records.spikes import Spike

from ..text import location
from .spans import Span

ENDED = ("finished", "failed", "stopped")
MIN_ZOOM_STEPS = 4
PAN_SHARE = 0.25  # of the window
LEAP_SHARE = 0.1
MAX_SETUPS = 50  # of a sweep's models, the latest

Listed = Finding | Spike  # a `Finding` may be only a suspicion


def mark(finding: Finding) -> Span:
    return ("✕", "error bold") if finding.severity == "error" else ("!", "warning bold")


class View:
    def __init__(
        self,
        history: History,
        overlay: History | None = None,
        labels: tuple[str, str] = ("A", "B"),
        notice: str = "",
    ) -> None:
        self.overlay = overlay
        self.labels = labels
        self.notice = notice
        self.on_change: Callable[[], None] = lambda: None
        self.frame = 0  # grows whenever news is taken in
        self.track: int | None = None  # None: all together
        self.rank: int | None = None
        self.message: Span | None = None  # shown until the next key
        self.spotlights = 0  # grows whenever the panes should turn to `finding` or `spike`
        self.watch(history)

    def watch(self, history: History) -> None:
        self.history = history
        self.cursor: int | None = None  # None: the latest step
        self.finding: Finding | None = None  # at most one of these two is selected
        self.spike: Spike | None = None
        self.moved_to: Evaluation | None = None  # by `up` or `down`, in this pause
        self.suspicions: list[Finding] = []
        self._setups: tuple[Hashable, list[Setup]] = (None, [])
        self.finding_is_news = False  # more recent than the pause, so that Source shows its line
        self._span: int | None = None  # of the zoomed window, in steps
        self._right: int | None = None  # its last step; None: it follows the run
        self._seen: set[int] = set()
        self.state = history.state(self.rank)
        self.advance()

    def _versions(self) -> tuple[int, int]:
        return self.history.version, self.overlay.version if self.overlay else 0

    @property
    def is_behind(self) -> bool:
        return self._versions() != self._taken

    def advance(self) -> None:
        """Takes in what has happened since the last frame."""
        self._taken = self._versions()
        self.frame += 1
        before, self.state = self.state, self.history.state(self.rank)
        self.ranks = self.history.ranks()
        other = self.overlay.state() if self.overlay else self.state
        self.first = self.state.first_step or 0
        self.last = max(self.state.step or 0, other.step or 0)
        self.findings = sorted(
            self.history.findings(), key=lambda f: (f.severity != "error", f.step, f.id)
        )
        was_suspected = self.finding in self.suspicions
        self.suspicions = self.history.suspicions()
        self.spikes = [s for s in self.history.spikes()[::-1] if self.rank in (None, s.rank)]
        if self.finding:
            peers = self.suspicions if was_suspected else self.findings
            self.finding = next((f for f in peers if f.id == self.finding.id), None)
        if self.spike:
            same = self.spike.identity()
            self.spike = next((s for s in self.spikes if s.identity() == same), None)
        if self.state.pause and self.state.pause != before.pause:
            self.finding_is_news = False
        if self.state.pause != before.pause:
            self.moved_to = None
        if self.state.pause or self.ended:
            news = [finding for finding in self.findings if finding.id not in self._seen]
            self._seen.update(finding.id for finding in news)
            if news:
                self.cursor = None if self.state.pause else self.cursor
                self._spotlight(news[0])

    @property
    def ended(self) -> bool:
        return self.state.state in ENDED

    @property
    def listed(self) -> list[Listed]:
        """All that can be selected. The latest spike comes first among the spikes."""
        return [*self.findings, *self.suspicions, *self.spikes]

    @property
    def selected(self) -> Listed | None:
        return self.finding or self.spike

    @property
    def setups(self) -> list[Setup]:
        """Of each model, at the step that is looked at."""
        if self._setups[0] != self.stamp:
            found = self.history.snapshots(Setup, self.cursor, self.table_rank)
            self._setups = self.stamp, sorted(found, key=lambda setup: setup.step)[-MAX_SETUPS:]
        return self._setups[1]

    @property
    def without_findings(self) -> str:
        """What may be said of a run that has none."""
        if not self.history.is_watched():
            return "Not watched in full."
        if not self.ended:
            return "No findings so far."
        return "No training seen." if self.state.step is None else "No findings."

    @property
    def stamp(self) -> Hashable:
        """Changes whenever a question put to the history could have another answer."""
        return self.frame, self.cursor, self.track, self.rank

    @property
    def table_rank(self) -> int:
        """The rank for a pane that can show only one."""
        return min(self.ranks, default=0) if self.rank is None else self.rank

    def where(self, file: str, line: int | None) -> str:
        return location(file, line, self.state.run.cwd if self.state.run else None)

    def say(self, text: str, role: str = "warning") -> None:
        self.message = (text, role)
        self.on_change()

    def window(self) -> tuple[int, int]:
        """The steps that the charts cover."""
        if self._span is None or self._span >= self.last - self.first:
            return self.first, max(self.last, self.first + 1)
        right = self.last if self._right is None else self._right
        right = min(max(right, self.first + self._span), self.last)
        return right - self._span, right

    def zoom(self, factor: float, around: int | None = None) -> None:
        first, last = self.window()
        span = max(round((last - first) / factor), MIN_ZOOM_STEPS)
        around = self.cursor if around is None else around
        if span >= self.last - self.first:
            self._span = self._right = None
        elif around is None:
            self._span = span
            self._right = None if self._right is None else (first + last + span) // 2
        else:
            share = (last - around) / (last - first) if first <= around <= last else 0.5
            self._span, self._right = span, around + round(share * span)
        self.on_change()

    def reset_zoom(self) -> None:
        self._span = self._right = None
        self.on_change()

    def pan(self, direction: int) -> None:
        if self._span is None:
            return self.say("The charts show the whole run: zoom in with + before you pan.")
        right = self.window()[1] + direction * max(round(self._span * PAN_SHARE), 1)
        self._right = None if right >= self.last else right
        return self.on_change()

    def go_to(self, step: int | None) -> None:
        """Moves the history cursor. None, or a step yet to come, follows the run again."""
        self.cursor = None if step is None or step > self.last else max(step, self.first)
        first, last = self.window()
        if self.cursor is None:
            self._right = None
        elif not first <= self.cursor <= last:
            self._right = self.cursor + (last - first) // 2
        else:
            self._right = last  # hold a zoomed window still while the run goes on
        self.on_change()

    def move(self, direction: int, leap: bool = False) -> None:
        first, last = self.window()
        stride = max(round((last - first) * LEAP_SHARE), 1) if leap else 1
        step = (self.last if self.cursor is None else self.cursor) + direction * stride
        self.go_to(None if step >= self.last else step)

    def select(self, item: Listed) -> None:
        """Jumps to its step and tensor."""
        self._spotlight(item)
        self.go_to(item.step)

    def _spotlight(self, item: Listed) -> None:
        self.spotlights += 1
        if isinstance(item, Spike):
            self.finding, self.spike = None, item
            return
        self.finding, self.spike, self.finding_is_news = item, None, True
        if self.rank is not None and self.rank not in (item.ranks or [item.rank]):
            self.rank = None

    def select_next_finding(self) -> None:
        """In the order of their steps, and round again. With no findings, whatever is listed."""
        choices = self.findings or self.listed
        if not choices:
            return self.say(self.without_findings, "muted")
        ordered = sorted(choices, key=lambda item: item.step)
        if (selected := self.selected) in ordered and selected.step == self.cursor:
            later = ordered[ordered.index(selected) + 1 :]
        else:
            later = [item for item in ordered if item.step >= (self.cursor or 0)]
        return self.select((later or ordered)[0])

    def follow_prompt(self, answer: Evaluation) -> None:
        if answer.place and self.state.pause:
            self.moved_to, self.finding_is_news = answer, False

    def choose_track(self, track: int | None) -> None:
        self.track = track
        self.on_change()

    def choose_rank(self, rank: int | None) -> None:
        self.rank = rank
        self.advance()
        self.on_change()

    def next_track(self) -> None:
        tracks = [track.track for track in self.history.tracks(self.table_rank)]
        if len(tracks) < 2:
            return self.say("There is no other track: a track is one optimizer.", "muted")
        return self.choose_track(_after(self.track, tracks))

    def next_rank(self) -> None:
        if len(self.ranks) < 2:
            return self.say("This run has one rank.", "muted")
        return self.choose_rank(_after(self.rank, self.ranks))


def _after(current: int | None, choices: list[int]) -> int | None:
    return next((choice for choice in choices if current is None or choice > current), None)
