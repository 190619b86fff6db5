"""Turns the sample of one step into records."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch.linalg import vector_norm

from ....oracles import arrays
from ....oracles.arrays import Array
from ....oracles.base import WEIGHT
from ....oracles.comparison import Comparison
from ....oracles.examiner import Examiner
from ....oracles.matching import Unmatched
from ....oracles.rounding import lift
from ....records.base import Place
from ....records.updates import GroupCheck, UpdateMismatch, UpdatesLost
from ...tensors.sampling import Stride
from . import lost
from .budget import FULL_FIRST_STEPS
from .rows import Batch, Row
from .step_sample import StepSample


@dataclass(frozen=True)
class Moment:
    """Where in the run a sample was taken."""

    step: int
    track: int
    track_step: int
    optimizer: str
    group_names: list[str]
    ids: list[int]  # of the optimizer's parameters, by position
    place: Place | None


@dataclass
class Result:
    groups: list[GroupCheck] = field(default_factory=list)
    mismatch: UpdateMismatch | None = None
    lost: UpdatesLost | None = None
    batches: int = 0
    inconclusive: int = 0  # parameters of which no element had a finite tolerance


Judged = tuple[Batch, Comparison]


class Audit:
    """Follows one optimizer."""

    def __init__(self, examiner: Examiner) -> None:
        self.examiner = examiner
        self._checks = 0
        self._slip: str | None = None  # of its first mismatch; repeats are only counted
        self._losses: dict[int, lost.Losses] = {}

    def judge(self, sample: StepSample, values: Sequence[Array], moment: Moment) -> Result:
        """Raises `Unmatched` if the step shows that the oracle is not this optimizer's."""
        self._checks += 1
        thorough = self._checks <= FULL_FIRST_STEPS
        judged = [(b, self.examiner.compare(b.observed, thorough)) for b in sample.batches(values)]
        result = Result(batches=len(judged))
        by_group: dict[int, list[Judged]] = {}
        for batch, comparison in judged:
            self._refuse_absent_state(batch, comparison)
            by_group.setdefault(batch.rows[0].group, []).append((batch, comparison))
            if comparison.has_gaps:
                result.inconclusive += batch.sums(~comparison.worst.isnan()).count(0)
        result.groups = [_group_check(group, parts) for group, parts in by_group.items()]
        if failed := [(batch, comparison) for batch, comparison in judged if not comparison.fits]:
            self._slip = self._explain(sample, judged, moment) if self._slip is None else self._slip
            result.mismatch = self._mismatch(sample, failed, moment)
        elif self._slip is None:
            result.lost = self._lost(judged, moment)
        return result

    def _refuse_absent_state(self, batch: Batch, comparison: Comparison) -> None:
        if comparison.absent and batch.observed.moved.any():
            raise Unmatched(f"it keeps no {comparison.absent[0]} in optimizer.state")

    def _mismatch(self, sample: StepSample, failed: list[Judged], moment: Moment) -> UpdateMismatch:
        failed.sort(key=lambda part: -int(part[1].off.sum()))
        rows = [row for part in failed for row in _failed_rows(*part)]
        batch, comparison = failed[0]
        row = rows[0]
        start = batch.starts[batch.rows.index(row)]
        span = slice(start, start + row.selection.size)
        off = [key for key, ratio in comparison.ratios.items() if (ratio[span] > 1).any()]
        quantity = WEIGHT if WEIGHT in off else off[0]
        sampled = int(comparison.ratios[quantity][span].nan_to_num().argmax())

        def at(values: Array | float) -> float:
            return arrays.at(values, start + sampled)

        inputs, match = batch.observed.before, self.examiner.match
        before = inputs.weight if quantity == WEIGHT else inputs.state.get(quantity)
        after = batch.observed.after[quantity]
        groups = sorted({row.group for row in rows})
        return UpdateMismatch(
            step=moment.step,
            track=moment.track,
            optimizer=moment.optimizer,
            algorithm="" if match.registered else match.oracle.name,
            known=match.known,
            group=", ".join(moment.group_names[group] for group in groups),
            params=[*dict.fromkeys(moment.ids[row.param] for row in rows)],
            quantity=quantity,
            expected=at(comparison.expected[quantity].value),
            actual=at(after),
            tolerance=at(comparison.expected[quantity].error),
            before=None if before is None else at(lift(before).value),
            element=_element(row, sampled) if arrays.is_array(after) else None,
            elements_off=int(comparison.off[span].sum()),
            elements=row.selection.size,
            also=[key for key in off if key != quantity],
            slip=self._slip or "",
            kernel=", ".join([*sample.kernel(row.group), row.dtype, row.device]),
            place=moment.place,
        )

    def _explain(self, sample: StepSample, judged: list[Judged], moment: Moment) -> str:
        batch, comparison = max(judged, key=lambda part: int(part[1].off.sum()))
        rows = _failed_rows(batch, comparison)
        if moment.ids.count(moment.ids[rows[0].param]) > 1:
            return "it is listed twice, so each step updates it twice"
        if sample.is_aliased(rows[0]):
            raise Unmatched("two of its parameters share their memory")
        failing = {row.param for row in rows}
        is_failing = comparison.off.new_tensor([row.param in failing for row in batch.rows])
        mask = is_failing.index_select(0, batch.row_numbers)
        elsewhere = sample.other_settings(rows[0].group, moment.group_names)
        stepped = any(other.observed.moved.any() for other, _ in judged)
        return self.examiner.explain(batch.observed, comparison, mask, elsewhere, stepped)

    def _lost(self, judged: list[Judged], moment: Moment) -> UpdatesLost | None:
        stuck: list[tuple[int, str, lost.Sums]] = []
        for batch, comparison in judged:
            dtype, inputs = batch.rows[0].dtype, batch.observed.before
            if dtype not in lost.LOW_PRECISION or self.examiner.match.oracle.warming_up(inputs):
                continue
            weight = inputs.weight.value
            # Where there is no gradient, only decay is asked for, and nothing is being learnt.
            wanted = arrays.where(inputs.grad.value, comparison.expected[WEIGHT].value, weight)
            sums = map(
                batch.sums, lost.measure(weight, wanted, batch.observed.after[WEIGHT], dtype)
            )
            lr = inputs.settings.get("lr") or 0.0
            for row, *values in zip(batch.rows, *sums, strict=True):
                param = moment.ids[row.param]
                if param not in self._losses:
                    self._losses[param] = lost.Losses(moment.step, lr)
                if evidence := self._losses[param].add(moment.step, lr, values, row.selection.size):
                    stuck.append((param, dtype, evidence))
        if not stuck:
            return None
        stuck.sort(key=lambda entry: -entry[2].share)
        _, dtype, worst = stuck[0]
        return UpdatesLost(
            step=min(sums.step for _, _, sums in stuck),
            track=moment.track,
            dtype=dtype,
            params=[param for param, _, _ in stuck],
            shares=[sums.share for _, _, sums in stuck],
            typical_update=worst.wanted / worst.elements,
            typical_spacing=worst.spacing / worst.elements,
            place=moment.place,
        )


def _failed_rows(batch: Batch, comparison: Comparison) -> list[Row]:
    """Those with the most elements off come first."""
    counted = zip(batch.rows, batch.sums(comparison.off), strict=True)
    return [row for row, count in sorted(counted, key=lambda pair: -pair[1]) if count]


def _element(row: Row, sampled: int) -> list[int] | None:
    if not isinstance(row.selection, Stride) or not row.shape:
        return None
    index, position = [0] * len(row.shape), row.selection.position(sampled)
    for dim in reversed(row.dims or range(len(row.shape))):
        position, index[dim] = divmod(position, row.shape[dim])
    return index


def _group_check(group: int, parts: list[Judged]) -> GroupCheck:
    worst = max(comparison.peak for _, comparison in parts)
    if worst < 0:
        return GroupCheck(group=group, state="unchecked", reason="no tolerance was finite")
    expected = actual = 0.0
    for batch, comparison in parts:
        weight = batch.observed.before.weight.value
        expected = math.hypot(expected, vector_norm(comparison.expected[WEIGHT].value - weight))
        actual = math.hypot(actual, vector_norm(batch.observed.after[WEIGHT] - weight))
    return GroupCheck(
        group=group,
        state="mismatch" if worst > 1 else "checked",
        expected_norm=expected,
        actual_norm=actual,
        error_ratio=worst,
    )
