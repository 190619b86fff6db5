"""Compares how two runs began: their arguments, versions, models, batches and optimizers."""

import shlex
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher

from ...records.base import Record
from ...records.loop import Backward, Params, Step, Track
from ...records.run import Hello, RunStarted
from ...records.setup import Environment, ModelStart, OptimizerSettings, Setup
from .differences import Difference, paired

FIRST_STEPS = 16  # what begins later is no part of the set-up
MAX_FACTS = 2_000
MAX_MODELS = 16
MAX_WORDS = 500  # of a command line that is compared word by word
_OUR_SEED, _TORCHS_SEED = "--seed", "torch's seed"


class SetUp:
    """Of a run's first rank. Each fact keeps the first value that it had."""

    def __init__(self) -> None:
        self.facts: dict[str, str] = {}
        self.argv: list[str] = []
        self.models: list[ModelStart] = []
        self._setups = self._backwards = 0

    def noting(self, records: Iterable[Record]) -> Iterator[Record]:
        """Passes the records on."""
        records = iter(records)
        for record in records:
            if not record.rank and len(self.facts) < MAX_FACTS:
                for name, value in self._facts_in(record):
                    self.facts.setdefault(name, str(value))
            yield record
            if isinstance(record, Backward) and record.step > FIRST_STEPS:
                break
        yield from records

    def _facts_in(self, record: Record) -> Iterator[tuple[str, object]]:
        if isinstance(record, RunStarted):
            self.argv = record.argv
            yield _OUR_SEED, record.seed
        elif isinstance(record, Hello):
            yield from {"torch": record.torch_version, "ranks": record.world_size}.items()
        elif isinstance(record, Environment):
            yield from ((setting.name, setting.value) for setting in record.settings)
        elif isinstance(record, Params):
            yield "device", " ".join(dict.fromkeys(info.device for info in record.params))
            yield "dtype", " ".join(dict.fromkeys(info.dtype for info in record.params))
        elif isinstance(record, ModelStart) and len(self.models) < MAX_MODELS:
            self.models.append(record)
        elif isinstance(record, Setup):
            which, self._setups = _ordinal("model", self._setups), self._setups + 1
            yield f"{which}'s weights", f"{record.trainable:,} trainable, {record.frozen:,} frozen"
            shapes = (f"{tensor.dtype}{tensor.shape}".replace(" ", "") for tensor in record.batch)
            yield f"{which}'s first batch", " ".join(shapes)
        elif isinstance(record, Backward):
            self._backwards += 1
        elif isinstance(record, Track | OptimizerSettings | Step):
            yield from self._optimizer_facts(record)

    def _optimizer_facts(
        self, record: Track | OptimizerSettings | Step
    ) -> Iterator[tuple[str, object]]:
        which = _ordinal("optimizer", record.track)
        if isinstance(record, Track):
            yield which, record.optimizer
        elif isinstance(record, OptimizerSettings):
            yield from ((f"{which}'s {each.name}", each.value) for each in record.settings)
        else:
            yield "backwards before the first update", self._backwards
            for name, values in (("lr", record.lrs), ("weight_decay", record.weight_decays)):
                texts = dict.fromkeys(f"{value:.7g}" for value in values if value is not None)
                yield f"{which}'s {name}", " and ".join(texts)


def _ordinal(noun: str, number: int) -> str:
    return f"{noun} {number + 1}" if number else noun


def in_setups(a: SetUp, b: SetUp) -> list[Difference]:
    """Only what both recordings hold is compared. The values are texts."""
    found = [Difference("arguments", *_changes(a.argv, b.argv))] if a.argv != b.argv else []
    for name, value in a.facts.items():
        is_overridden = name == _OUR_SEED and _TORCHS_SEED in a.facts and _TORCHS_SEED in b.facts
        if value and b.facts.get(name, value) not in (value, "") and not is_overridden:
            found.append(Difference(name, value, b.facts[name]))
    for i, j in paired([start.model for start in a.models], [start.model for start in b.models]):
        if i is not None and j is not None:
            found += _in_layers(a.models[i], b.models[j])
    return found


def _in_layers(a: ModelStart, b: ModelStart) -> Iterator[Difference]:
    """Layers that differ in the same way share a line."""
    paths: dict[tuple[str | None, str | None], list[str]] = {}
    for i, j in paired([each.name for each in a.layers], [each.name for each in b.layers]):
        x, y = None if i is None else a.layers[i], None if j is None else b.layers[j]
        ours, theirs = x.value.split() if x else [], y.value.split() if y else []
        if ours != theirs and (either := x or y):
            if ours[:1] != theirs[:1]:  # another class has other settings
                ours, theirs = ours[:1], theirs[:1]
            paths.setdefault(_changes(ours, theirs), []).append(either.name or a.model)
    for values, (first, *others) in paths.items():
        yield Difference(first + (f" and {len(others):,} more" if others else ""), *values)


def _changes(a: list[str], b: list[str]) -> tuple[str | None, str | None]:
    """The words that differ, each with the option that it follows."""
    ours: list[str] = []
    theirs: list[str] = []
    is_short = len(a) + len(b) <= MAX_WORDS
    edits = SequenceMatcher(None, a, b).get_opcodes() if is_short else [("", 0, len(a), 0, len(b))]
    for tag, i, i_end, j, j_end in edits:
        if tag != "equal":
            is_value = not any(word.startswith("-") for word in (*a[i:i_end][:1], *b[j:j_end][:1]))
            option = int(is_value and i > 0 and a[i - 1].startswith("-") and "=" not in a[i - 1])
            ours += a[i - option : i_end]
            theirs += b[j - option : j_end]
    return _joined(ours), _joined(theirs)


def _joined(words: list[str]) -> str | None:
    return " ".join(shlex.quote(w) if " " in w or not w else w for w in words) or None
