from dataclasses import dataclass

from ..bounded import BoundedDict
from ..records.base import Place
from ..records.losses import Microbatch, Microbatches
from .base import Context, Rule

COUNT_RATIO = 2.0  # below this, the gradient hardly differs from the whole batch's
UNEVEN_SHARE = 1 / 3  # of the steps that were looked at
UNEVEN_STEPS = 6
TOLERANCE = 0.02  # weights in bfloat16 are equal only to about 1%
MAX_SITES = 256
LISTED_COUNTS = 8


@dataclass(slots=True)
class _Site:
    steps: int = 0
    uneven_steps: int = 0
    first_step: int = 0


class UnevenAccumulation(Rule):
    name = "uneven-accumulation"
    summary = "microbatch means count equally although their numbers of labels differ widely"
    reads = (Microbatches,)
    explanation = f"""\
The backwards of a step each took a mean over their own labels, and the means were added with equal
weights, although one microbatch had {COUNT_RATIO:g} times the labels of another or more. Labels in
short microbatches then count more, and the step differs from that of one large batch. This held on
{UNEVEN_STEPS} steps or more, and on a third of those that were looked at.

Each label's weight is read from the gradient that reaches `cross_entropy`, `nll_loss` or a `gather`
of log-probabilities, so any arithmetic after the loss is accounted for. It stays quiet for equal
weights per label, means per sequence, terms with a backward each, an epoch's short last batch, and
images. With one sequence a microbatch, a mean per sequence may be meant, so that is not reported.

Sum each microbatch's loss, and divide by the number of labels in the whole step. With the Trainer
of transformers, that is `num_items_in_batch`.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sites: BoundedDict[Place | None, _Site] = BoundedDict(MAX_SITES)

    def observe(self, record: Microbatches) -> None:
        site = self._sites.setdefault(record.place, _Site())
        site.steps += 1
        counts = _uneven_counts(record.parts)
        if counts:
            site.first_step = site.first_step if site.uneven_steps else record.step
            site.uneven_steps += 1
        if site.uneven_steps < max(UNEVEN_STEPS, UNEVEN_SHARE * site.steps):
            self.withdraw(record.place)
        elif counts:
            listed = ", ".join(map(str, counts[:LISTED_COUNTS])) + ", …" * (
                len(counts) > LISTED_COUNTS
            )
            self.report(
                record.place,
                site.first_step,
                "Microbatches count equally although their numbers of labels differ, so one label "
                f"weighs {max(counts) / min(counts):.3g} times as much as another of its step.",
                place=record.place,
                evidence=[
                    f"step {record.step}: {listed} labels, with the same total weight each",
                    f"{site.uneven_steps} of {site.steps} steps were this uneven",
                ],
                remedy="Sum the loss, and divide by the labels of the whole step "
                "(num_items_in_batch in transformers). If equal microbatches are meant, pass "
                "--ignore uneven-accumulation.",
            )


def _uneven_counts(parts: list[Microbatch]) -> list[int]:
    """The numbers of labels, if they differ widely while the microbatches weigh the same."""
    most_rows = max(part.rows for part in parts)
    full = [part for part in parts if part.rows == most_rows]
    if len(full) == len(parts) - 1:  # the other one ends an epoch
        parts = full
    parts = [part for part in parts if part.labels]
    if most_rows == 1 or not parts:
        return []
    counts = [part.labels for part in parts]
    is_mean = all(_is_close(p.total_weight, p.labels * p.largest_weight) for p in parts)
    is_equal = all(_is_close(part.total_weight, parts[0].total_weight) for part in parts)
    return counts if is_mean and is_equal and max(counts) >= COUNT_RATIO * min(counts) else []


def _is_close(a: float, b: float) -> bool:
    return abs(a - b) <= TOLERANCE * abs(b)
