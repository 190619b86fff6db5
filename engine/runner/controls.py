"""What a viewer may ask of a live run, as commands. No call blocks: effects arrive as records.

The dashboard of `tui run` hands these to the run, and that of `tui attach` sends them by a socket.
"""

import itertools
import secrets
from collections.abc import Callable

from ..conditions import parse_condition
from ..records.commands import Command, Evaluate, Go, Hold, Inspect, Question, ShowBatch, Stop

MAX_STEP = 2**62  # what a command can carry


class Attach(Command):
    """The first command on a viewer's socket."""

    name: str
    takes_over: bool = False  # from a viewer that is driving


class StillHere(Command):
    """Keeps a viewer from being taken for stuck."""


class NextMicrobatch(Command):
    pass


class NextStep(Command):
    track: int | None = None


class ToFinding(Command):
    pass


class TypeInput(Command):
    text: str


class Ask(Command):
    """A question for one rank: that of the prompt, of the inspector, or else of the Batch pane."""

    rank: int
    request: int
    source: str | None = None
    param: int | None = None

    def question(self) -> Question:
        if self.source is not None:
            return Evaluate(request=self.request, source=self.source)
        if self.param is not None:
            return Inspect(request=self.request, param=self.param)
        return ShowBatch(request=self.request)


class Controls:
    def __init__(self, send: Callable[[Command], None]) -> None:
        self._send = send
        # All viewers get all answers, so each numbers its questions from a place of its own.
        self._requests = itertools.count(secrets.randbits(60))

    def pause(self) -> None:
        self._send(Hold())

    def resume(self) -> None:
        self._send(Go())

    def next_microbatch(self) -> None:
        self._send(NextMicrobatch())

    def next_step(self, track: int | None = None) -> None:
        """Until `track` has stepped again, or else to the end of the next step."""
        self._send(NextStep(track=track))

    def run_to(self, step: int) -> None:
        """Until that step has ended."""
        self._send(Go(step=min(step, MAX_STEP)))

    def run_to_finding(self) -> None:
        self._send(ToFinding())

    def run_until(self, condition: str) -> None:
        """Raises `ConditionError` for a bad condition."""
        parse_condition(condition)
        self._send(Go(condition=condition))

    def stop(self) -> None:
        """Ask the script to end. A second call sends SIGTERM, and a third SIGKILL."""
        self._send(Stop())

    def evaluate(self, source: str, rank: int = 0) -> int:
        """The request number that the `Evaluation` will carry."""
        return self._ask(rank, source=source)

    def inspect(self, param: int, rank: int = 0) -> int:
        """The request number that the `Inspection` will carry."""
        return self._ask(rank, param=param)

    def show_batch(self, rank: int = 0) -> int:
        """The request number that the `BatchContents` will carry."""
        return self._ask(rank)

    def send_input(self, text: str) -> None:
        """Type into the script's terminal, for its `input()` or `breakpoint()`."""
        self._send(TypeInput(text=text))

    def _ask(self, rank: int, source: str | None = None, param: int | None = None) -> int:
        request = next(self._requests)
        self._send(Ask(rank=rank, request=request, source=source, param=param))
        return request
