"""Turns the numbers of one script into those of the run, and back.

Each probe counts its steps, tracks and parameters from 0, as it would in a run of its own. The run
counts on from script to script, so that views and recordings see the phases of one training.
"""

import ast
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..records.base import Record
from ..records.commands import Command, Go, Inspect, Welcome
from ..records.logs import PlannedSteps
from ..records.loop import Backward, ParamInfo, Params, Step, Track
from ..records.plain import Plain
from ..records.run import Paused

# By attribute of `Offsets`: the fields, of any record, that hold such numbers.
_FIELDS = {
    "steps": ("step", "first_step", "last_step"),
    "backward_calls": ("backward_calls",),
    "time_s": ("time_s",),
    "tracks": ("track", "tracks", "other_track"),
    "params": ("param", "params", "estimated", "evaluating", "called", "weight", "master_of"),
    "ranks": ("shard_ranks", "replica_ranks"),
}
_KINDS = {name: kind for kind, names in _FIELDS.items() for name in names}

P = TypeVar("P", bound=Plain)


@dataclass
class Offsets:
    """How much of each kind came before a script."""

    steps: int = 0
    backward_calls: int = 0
    time_s: float = 0.0
    tracks: int = 0
    params: int = 0
    ranks: int = 0

    def move_past(self, record: Record) -> None:
        """`record` has the run's numbers."""
        if isinstance(record, Backward | Step):
            self.steps = max(self.steps, record.step + 1)
            self.time_s = max(self.time_s, record.time_s)
        elif isinstance(record, Track):
            self.tracks = max(self.tracks, record.track + 1)
        elif isinstance(record, Params):
            self.params = max([self.params, *(info.id + 1 for info in record.params)])


class Numbering:
    """Of one process."""

    def __init__(self, offsets: Offsets) -> None:
        self._offsets = offsets
        self._is_plain = offsets == Offsets()
        self._conditions = "", ""  # the latest as the script has it, and as the user typed it

    def for_the_run(self, record: Record) -> Record:
        if self._is_plain:
            return record
        record = self._moved(record)
        if isinstance(record, PlannedSteps) and record.total_steps and record.script_step is None:
            return replace(record, total_steps=record.total_steps + self._offsets.steps)
        if isinstance(record, Paused) and record.reason == self._conditions[0]:
            return replace(record, reason=self._conditions[1])
        return record

    def for_the_script(self, command: Command) -> Command:
        if self._is_plain:
            return command
        if isinstance(command, Welcome):
            return replace(command, go=self._own_go(command.go))
        if isinstance(command, Inspect):
            return replace(command, param=command.param - self._offsets.params)
        return self._own_go(command) if isinstance(command, Go) else command

    def _moved(self, whole: P) -> P:
        changes = {}
        kinds = {**_KINDS, "id": "params"} if isinstance(whole, ParamInfo) else _KINDS
        for name, value in whole.as_dict().items():
            items = value if type(value) is list else [value]
            if items and isinstance(items[0], Plain):
                moved: list[Any] = [self._moved(item) for item in items]
            elif items and name in kinds and type(items[0]) in (int, float):
                offset = getattr(self._offsets, kinds[name])
                moved = [item + offset for item in items]
            else:
                continue
            changes[name] = moved if items is value else moved[0]
        return replace(whole, **changes) if changes else whole

    def _own_go(self, go: Go) -> Go:
        """A target in an earlier script becomes the nearest one in this."""
        offsets, changes = self._offsets, dict[str, Any]()
        if go.step is not None:
            changes["step"] = max(go.step - offsets.steps, 0)
        if go.backward_calls is not None:
            changes["backward_calls"] = max(go.backward_calls - offsets.backward_calls, 1)
        if go.track is not None:
            own = go.track - offsets.tracks
            changes |= {"track": own} if own >= 0 else {"track": None, "step": 0}
        if go.condition:
            changes["condition"] = _counted_from(offsets.steps, go.condition)
            self._conditions = changes["condition"], go.condition
        return replace(go, **changes)


def _counted_from(first_step: int, condition: str) -> str:
    """`step > 100` is `step > 60` to a script that began at step 40."""
    tree = ast.parse(condition.strip(), mode="eval")
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Compare)):
        sides = [node.left, *node.comparators]
        if any(isinstance(side, ast.Name) and side.id == "step" for side in sides):
            for number in (side for side in sides if isinstance(side, ast.Constant)):
                number.value = float(ast.literal_eval(number)) - first_step
    return ast.unparse(tree)
