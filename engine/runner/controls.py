"""What a view may ask of a live run. No call blocks: the effects arrive as records."""

from typing import Protocol


class Controls(Protocol):
    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def next_microbatch(self) -> None: ...

    def next_step(self, track: int | None = None) -> None:
        """Until `track` has stepped again, or else to the end of the next step."""

    def run_to(self, step: int) -> None:
        """Until that step has ended."""

    def run_to_finding(self) -> None: ...

    def run_until(self, condition: str) -> None:
        """Raises `ConditionError` for a bad condition."""

    def stop(self) -> None:
        """Ask the script to end. A second call sends SIGTERM, and a third SIGKILL."""

    def evaluate(self, source: str, rank: int = 0) -> int:
        """The request number that the `Evaluation` will carry."""

    def inspect(self, param: int, rank: int = 0) -> int:
        """The request number that the `Inspection` will carry."""

    def show_batch(self, rank: int = 0) -> int:
        """The request number that the `BatchContents` will carry."""

    def send_input(self, text: str) -> None:
        """Type into the script's terminal, for its `input()` or `breakpoint()`."""
