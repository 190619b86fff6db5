import os

from ..records.base import Place
from ..records.losses import LossInput
from .base import Context, Rule

MIN_VALUES = 8  # fewer logits may add up to 1 by chance
SUM_TOLERANCE = 0.05  # of a row of probabilities; bfloat16 alone loses about 0.01
POSITIVE = 0.01  # log(p + eps) lies a little above 0
# With no graph, a sigmoid shows only in many values that reach both ends and pass neither.
MIN_SIGMOID_VALUES = 32
SIGMOID_END = 0.02

_MEANT = " If that is meant, pass --ignore wrong-loss-input."


class WrongLossInput(Rule):
    name = "wrong-loss-input"
    summary = "a loss gets probabilities or scores where it wants something else"
    reads = (LossInput,)
    explanation = """\
| The loss | Wants | Got | Fix |
|---|---|---|---|
| `cross_entropy`, or `log_softmax` or `logsumexp` by hand | Logits | A softmax | Drop the softmax |
| `binary_cross_entropy_with_logits`, or `logsigmoid` by hand | Logits | A sigmoid | \
Drop the sigmoid |
| `nll_loss`, `kl_div`, `ctc_loss` | Log-probabilities | A softmax, or a layer's output | Use \
`log_softmax` |
| `nll_loss`, `ctc_loss` | Rows that add up to 1 | A softmax along another axis | \
Pass the classes' `dim` |

The input is followed back through views, indexing and casts. Under `no_grad` and after compiled
code there is no graph, and the values of the first rows decide.

It stays quiet where a product or a sum lies between, as in a gate or a mixture, and for
probabilities as targets, `log_softmax` twice, the log of anything, `nll_loss(reduction="none")` as
a gather, and a square of pairs that is normalized both ways.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._traced: set[tuple[str | None, str]] = set()  # the faults that a graph has shown

    def observe(self, record: LossInput) -> None:
        got = _what_it_got(record)
        if got is None:
            return
        # An evaluation of the same model has the same cause, and no line of its own for it.
        kind, traced = (record.wants, got), (self.context.test, f"{record.wants} {got}")
        if record.source and traced not in self._traced:
            self._traced.add(traced)
            self.withdraw(kind)
        elif traced in self._traced and not record.source_place:
            return
        message, remedy = _sentences(record, got)
        self.report(
            (kind, record.source_place) if record.source else kind,
            record.step,
            message,
            place=_place_of(record),
            subjects=[record.source_module] if record.source_module else [],
            evidence=_evidence(record, got),
            remedy=remedy,
        )


def _place_of(record: LossInput) -> Place | None:
    """A softmax that is there by mistake is at fault, but a layer is not."""
    return record.place if record.source == "layer" else record.source_place or record.place


def _what_it_got(record: LossInput) -> str | None:
    values = record.values
    if record.source in ("softmax", "sigmoid"):
        return "probabilities"
    if values is None:
        return None
    if record.source == "log_softmax":
        return None if _are_ones(values.exp_sums) else "another axis"
    is_fraction = values.low >= 0 and values.high <= 1
    if record.wants == "log-probabilities":
        if is_fraction and not record.source and _are_ones(values.sums):
            return "probabilities"
        return "scores" if values.high > POSITIVE else None
    if record.wants == "logits":
        is_sure = values.count >= MIN_VALUES and _are_ones(values.sums)
    else:
        spans = values.low < SIGMOID_END and values.high > 1 - SIGMOID_END
        is_sure = values.count >= MIN_SIGMOID_VALUES and spans
    return "probabilities" if is_fraction and is_sure else None


def _are_ones(sums: tuple[float, float]) -> bool:
    """A NaN is another rule's matter."""
    return not any(abs(total - 1) > SUM_TOLERANCE for total in sums)


def _sentences(record: LossInput, got: str) -> tuple[str, str]:
    loss = record.function
    if got == "another axis":
        return (
            f"The softmax runs over dim {record.source_dim}, but {loss} takes its classes from "
            "another axis.",
            "Pass the dim of the classes to the softmax. If the input is reshaped for the loss, "
            "permute it first.",
        )
    if record.wants == "log-probabilities":
        given = "probabilities" if got == "probabilities" else "raw scores"
        return (
            f"{loss} wants log-probabilities, and gets {given}.",
            "Give it the log_softmax of the logits." + _MEANT,
        )
    applied = "softmax" if record.wants == "logits" else "sigmoid"
    return (
        f"The result of a {applied} goes into {loss}, which wants logits and applies the {applied} "
        "again. The loss cannot fall far, and confident mistakes get almost no gradient.",
        f"Give the loss the logits, and apply the {applied} only to predict.",
    )


def _evidence(record: LossInput, got: str) -> list[str]:
    lines, values = [], record.values
    if record.source:
        source = "a layer" if record.source == "layer" else "the softmax"
        source = "the sigmoid" if record.source == "sigmoid" else source
        line = f"its input is the result of {source}, of shape {tuple(record.source_shape)}"
        if record.place and record.place != _place_of(record):
            line += f"; the loss is at {os.path.basename(record.place.file)}:{record.place.line}"
        lines.append(line)
    if values and got == "another axis":
        low, high = values.exp_sums
        lines.append(f"a row's probabilities add up to between {low:.3g} and {high:.3g}, not to 1")
    elif values:
        line = (
            f"the first {values.count:,} values lie between {values.low:.3g} and {values.high:.3g}"
        )
        if record.wants == "log-probabilities":
            line += ", and a log-probability is never above 0"
        elif record.wants == "logits":
            line += ", and each row adds up to 1"
        lines.append(line)
    return lines
