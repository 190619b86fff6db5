"""Puts the origin of a NaN or Inf into words."""

import math

from ...records.autograd import NonFinite, TensorSummary

_REACHED = {
    "loss": "it reached the loss",
    "gradient": "it reached the gradients",
    "weight": "it reached the weights",
    "optimizer state": "it reached the optimizer's state",
    "buffer": "it stays in a buffer",
    "unused loss": "it reached a loss on which the script ran no backward",
    "evaluation": "it reached the results of an evaluation",
    "exit": "the script ended before backward",
}
LISTED_ROWS = 8
_CERTAINTY = {
    "exact": "the origin is exact",
    "inferred": "the origin is inferred",
    "unknown": "the origin is unknown",
}


def _kind(summary: TensorSummary | None) -> str:
    if summary is None:
        return "NaN or Inf"
    if summary.nans:
        return "NaN"
    return "Inf" if summary.positive_infs else "-Inf"


def message(cause: NonFinite, weight: str | None) -> str:
    kind, op = _kind(cause.output), cause.op or "an op"
    inside = f" in module {cause.module}" if cause.module else ""
    reached = _REACHED.get(cause.reached, "it reached the loss")
    if cause.holders and cause.culprit == "weight":
        when = "from the start" if cause.phase == "input" else f"by step {cause.step}"
        return f"{cause.holders[0]} held {kind} {when}."
    if cause.certainty == "unknown":
        where = {
            "block": f"arose somewhere inside {op}{inside}",
            "outside": f"came from a tensor that has no graph, and met it at {op}{inside}",
            "update": "appeared between the backward pass and the update",
            "weight": f"was written into {weight or 'a weight'}",
        }.get(cause.culprit, f"was first seen at {op}{inside}" if cause.op else "appeared")
        return f"{kind} {where}, and {reached}."
    if cause.culprit == "data":
        made = f", made by {op}" if cause.op else ""
        return f"The input data holds {kind}{_rows(cause.output)}{made}, and {reached}."
    if cause.culprit == "weight":
        return f"{weight or 'A weight'} held {kind} before any update, and {reached}."
    if cause.culprit == "state":
        when = "held" if cause.phase == "input" else "came to hold"
        return f"The optimizer's state for {weight or 'a weight'} {when} {kind}."
    if cause.culprit == "update":
        return f"{op} wrote {kind} into {weight or 'a weight'}, from finite gradients."
    if cause.culprit == "scale":
        return "Scaled gradients overflowed, and the optimizer's step was not skipped."
    if cause.culprit == "mask":
        return f"{op} gave {kind} from a -inf mask{inside}, and {reached}."
    phase = "before the update" if cause.phase == "optimizer" else f"in the {cause.phase} pass"
    return f"{op} made {kind} {phase}{',' * bool(inside)}{inside}, and {reached}."


def _rows(summary: TensorSummary | None) -> str:
    if summary is None or not summary.bad_rows:
        return ""
    listed = ", ".join(map(str, summary.bad_rows))
    left = summary.bad_row_count - len(summary.bad_rows)
    plural = "s" * (summary.bad_row_count > 1)
    return f" in row{plural} {listed}" + (f" and {left} more" if left else "")


def evidence(cause: NonFinite) -> list[str]:
    certainty = _CERTAINTY[cause.certainty]
    lines = [
        f"step {cause.step}, microbatch {cause.microbatch + 1}, phase {cause.phase}; {certainty}"
    ]
    if (output := cause.output) is not None:
        lines.append(f"{_label(output, 'output')}: {_bad_counts(output)}{_rows(output)}")
        first = ", ".join(f"{bad.value} at {bad.index}" for bad in output.first_bad)
        if first and output.shape:
            lines.append(f"first bad values: {first}")
    lines += [f"{_label(summary, 'input')}: {_range(summary)}" for summary in cause.inputs]
    lines += _batch_rows(cause)
    if cause.holders:
        lines.append(f"it was left in {', '.join(cause.holders)}")
    return lines + cause.notes + ["no update has used it"] * (cause.outcome == "harmless")


def _batch_rows(cause: NonFinite) -> list[str]:
    found, output = cause.rows, cause.output
    if found is None or (not found.samples and output and output.bad_rows == found.rows):
        return []  # the output's own line names them

    def listed(noun: str, numbers: list[int]) -> str:
        left = found.count - len(numbers[:LISTED_ROWS])
        more = f" and {left} more" if left else ""
        return f"{noun}{'s' * (found.count > 1)} {', '.join(map(str, numbers[:LISTED_ROWS]))}{more}"

    line = f"it came from {listed('row', found.rows)} of a batch of {found.batch_size}"
    if found.samples:
        line += f": {listed('sample', found.samples)} of the loader's dataset"
    return [line]


def _label(summary: TensorSummary, fallback: str) -> str:
    name = fallback if summary.name in ("", "self") else summary.name
    return f"{name}, {summary.dtype} {summary.shape}"


def _bad_counts(summary: TensorSummary) -> str:
    counts = f"{summary.nans} NaN, {summary.positive_infs} +Inf and {summary.negative_infs} -Inf"
    return f"{counts} of {math.prod(summary.shape)}"


def _range(summary: TensorSummary) -> str:
    size = math.prod(summary.shape)
    if size == 0:
        return "empty"
    parts = []
    if summary.low is not None and summary.high is not None:
        same = summary.low == summary.high
        parts.append(
            f"{summary.low:.4g}" if same else f"from {summary.low:.4g} to {summary.high:.4g}"
        )
    counts = {
        "NaN": summary.nans,
        "+Inf": summary.positive_infs,
        "-Inf": summary.negative_infs,
        "negative": summary.negatives,
        "zero": summary.zeros,
    }
    noun = "inputs" if summary.name in ("", "self", "input") else "values"
    parts += [
        f"{count} of {size} {noun} {'is' if count == 1 else 'are'} {what}"
        for what, count in counts.items()
        if count and (size > 1 or not parts)
    ]
    return "; ".join(parts)
