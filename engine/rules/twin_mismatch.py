"""Declared twins moved apart."""

import math

from ..records.updates import Twin
from ..records.wording import describe_distance
from .base import Rule
from .superseding import ALL

LISTED_TENSORS = 5


class TwinMismatch(Rule):
    name = "twin-mismatch"
    summary = "declared twins moved apart"
    severity = "error"
    reads = (Twin,)
    superseded_by = ("non-finite",)
    explanation = """\
`engine.compare(name, actual, expected)` found an element with
`|actual - expected| > atol + rtol * |expected|`, or a tensor that one side lacks. The finding gives
the first step at which that happened and the tensors that were furthest out. Later failures of the
same comparison add to its count.

Twins that part at once differ in their arithmetic: a loss that is not divided by the number of
microbatches, another learning rate, a missing term. Twins that part slowly, and only just, may
differ by rounding alone: pass a wider `rtol` and `atol`, or compare in float64.

Tracks that are paired only because they start from equal weights never raise this finding.
"""

    def observe(self, record: Twin) -> None:
        if record.within or not record.declared:
            return
        parted = [tensor for tensor in record.worst if not tensor.within]
        message = f'The twins of "{record.name}" parted'
        if parted:
            message += f": {describe_distance(parted[0])}"
            if record.tolerance is not None and not parted[0].note:
                message += f", where {record.tolerance:.2g} is allowed"
        evidence = [describe_distance(tensor) for tensor in parted[:LISTED_TENSORS]]
        if record.tensors > 1:
            evidence.append(
                f"{record.tensors_off} of {record.tensors} tensors are out of tolerance"
            )
        if record.products:
            evidence.append(
                f"this device may multiply float32 in {record.products.upper()}: the default "
                "tolerances allow for that, and those that you pass are not widened"
            )
        self.report(
            record.name,
            record.step,
            f"{message}.",
            place=record.place,
            params=record.params,
            # A NaN does not explain a finite distance.
            concerns=frozenset() if math.isfinite(record.max_abs_diff) else ALL,
            subjects=[tensor.name for tensor in parted],
            evidence=evidence,
            remedy="Look at what the two do differently in this step. If only rounding separates "
            "them, pass a wider rtol and atol.",
        )
