"""Names the rows of a batch that a NaN or Inf came from, and their dataset indices."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ....records.autograd import BadRows, NonFinite
from ...graph.walk import walk
from ...training.batches import Rows
from .reporter import Reporter

MAX_ROWS = 32


class Batch:
    """The one behind a loss. Make it while the loss's graph is whole."""

    def __init__(self, reporter: Reporter, roots: Sequence[Any]) -> None:
        self._rows: Rows | None = None
        self._weight_lengths: set[int] = set()
        try:
            self._rows = reporter.context.rows_behind(roots)
            self._weight_lengths = {n for leaf in walk(roots).leaves for n in leaf.shape[:2]}
        except Exception as error:
            reporter.failed(error)

    def blamed(self, cause: NonFinite) -> NonFinite:
        """With the rows, unless all are bad or a weight is to blame."""
        rows = self._rows
        if rows is None or cause.culprit in ("weight", "update", "state", "scale"):
            return cause
        bad = [at for at, loss in enumerate(rows.losses) if not math.isfinite(loss)]
        count = len(bad)
        # Batch norm spreads a bad row to all, and a loss written by hand shows none.
        if not 0 < count < rows.size and (origin := cause.output):
            is_data = cause.culprit == "data"
            # What is as long as a weight may have been computed from that alone.
            if origin.shape[:1] == [rows.size] and (
                is_data or rows.size not in self._weight_lengths
            ):
                bad, count = origin.bad_rows, origin.bad_row_count
        if not (0 < count < rows.size or (count == rows.size == 1 and cause.culprit == "data")):
            return cause
        samples = rows.samples and [rows.samples[at] for at in bad[:MAX_ROWS]]
        found = BadRows(rows=bad[:MAX_ROWS], count=count, batch_size=rows.size, samples=samples)
        return replace(cause, rows=found)
