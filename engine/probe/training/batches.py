"""PLACEHOLDER"""

from typing import Any, NamedTuple


class LoadedBatch(NamedTuple):
    """A DataLoader has given out a batch, which the script may be fetching ahead."""

    loader: Any
    content: Any


class Rows(NamedTuple):
    """Of the batch behind one backward."""

    losses: list[float]
    samples: list[int] | None  # their dataset indices
