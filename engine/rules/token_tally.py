"""Pools what the batches of one call site show of its token labels, for the rules that judge it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from ..bounded import BoundedDict
from ..records.losses import TokenLabels

MAX_SITES = 256
# A masked model on text that repeats fits the next token in single batches, and 94% over many.
MIN_BATCHES = 10
FITS = 0.98
MIN_TELLING_LABELS = 50


@dataclass(slots=True)
class Tally:
    first: TokenLabels
    last: TokenLabels
    batches: int = 0
    equal: list[int] = field(default_factory=lambda: [0, 0, 0])
    unequal: list[int] = field(default_factory=lambda: [0, 0, 0])
    labels: int = 0
    padding: int = 0
    ends_scored: int = 0
    ends_left_out: int = 0
    causal_batches: int = 0
    examined: int = 0
    visible: int = 0
    has_next_token_beside: bool = False  # another loss of the same step predicts the next token

    def add(self, record: TokenLabels) -> None:
        self.last = record
        self.batches += 1
        self.equal = [a + b for a, b in zip(self.equal, record.equal, strict=True)]
        self.unequal = [a + b for a, b in zip(self.unequal, record.unequal, strict=True)]
        self.labels += record.labels
        self.padding += record.padding
        self.ends_scored += record.ends_scored
        self.ends_left_out += record.ends_left_out
        self.causal_batches += record.is_causal
        self.examined += record.examined
        self.visible += record.visible

    def share(self, offset: int) -> float:
        return self.equal[offset] / max(self.equal[offset] + self.unequal[offset], 1)

    def fits(self, offset: int) -> bool:
        """The label at each position is the input's token `offset` places on."""
        is_enough = self.batches >= MIN_BATCHES and self.equal[offset] >= MIN_TELLING_LABELS
        return is_enough and self.share(offset) >= FITS

    @property
    def visible_share(self) -> float:
        return self.visible / max(self.examined, 1)


class Tallies(BoundedDict[Hashable, Tally]):
    def __init__(self) -> None:
        super().__init__(MAX_SITES)

    def add(self, record: TokenLabels, test: str | None) -> Tally:
        key = (record.rank, test, record.place, record.classes, record.is_evaluation)
        tally = self.setdefault(key, Tally(record, record))
        tally.add(record)
        return tally
