"""Turns the sample of one step into records."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ....oracles.base import WEIGHT
from ....oracles.examiner import Comparison, Examiner
from ....oracles.matching import Unmatched
from ....oracles.rounding import Array, lift
from ....records.base import Place
from ....records.updates import GroupCheck, UpdateMismatch, UpdatesLost
from ...tensors.sampling import Stride
from . import lost
from .budget import FULL_FIRST_STEPS
from .step_sample import Batch, Row, StepSample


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

    def judge(self, sample: StepSample, arrays: Sequence[Array], moment: Moment) -> Result:
        """Raises `Unmatched` if the step shows that the oracle is not this optimizer's."""
        self._checks += 1
        thorough = self._checks <= FULL_FIRST_STEPS
        judged = [(b, self.examiner.compare(b.observed, thorough)) for b in sample.batches(arrays)]
        result = Result(batches=len(judged))
        by_group: dict[int, list[Judged]] = {}
        for batch, comparison in judged:
            self._refuse_absent_state(batch, comparison)
            by_group.setdefault(batch.rows[0].group, []).append((batch, comparison))
            worst = np.fmax.reduceat(comparison.worst, batch.starts)
            result.inconclusive += int(np.isnan(worst).sum())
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
        failed.sort(key=lambda part: -part[1].off.sum())
        rows = [row for part in failed for row in _failed_rows(*part)]
        batch, comparison = failed[0]
        row = rows[0]
        start = batch.starts[batch.rows.index(row)]
        span = slice(start, start + row.selection.size)
        off = [key for key, ratio in comparison.ratios.items() if (ratio[span] > 1).any()]
        quantity = WEIGHT if WEIGHT in off else off[0]
        sampled = int(np.nanargmax(comparison.ratios[quantity][span]))

        def at(values: Array | float) -> float:
            return float(np.broadcast_to(values, comparison.worst.shape)[start + sampled])

        inputs, match = batch.observed.before, self.examiner.match
        before = inputs.weight if quantity == WEIGHT else inputs.state.get(quantity)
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
            actual=at(batch.observed.after[quantity]),
            tolerance=at(comparison.expected[quantity].error),
            before=None if before is None else at(lift(before).value),
            element=_element(row, sampled) if np.ndim(batch.observed.after[quantity]) else None,
            elements_off=int(comparison.off[span].sum()),
            elements=row.selection.size,
            also=[key for key in off if key != quantity],
            slip=self._slip or "",
            kernel=", ".join([*sample.kernel(row.group), row.dtype, row.device]),
            place=moment.place,
        )

    def _explain(self, sample: StepSample, judged: list[Judged], moment: Moment) -> str:
        batch, comparison = max(judged, key=lambda part: part[1].off.sum())
        rows = _failed_rows(batch, comparison)
        if moment.ids.count(moment.ids[rows[0].param]) > 1:
            return "it is listed twice, so each step updates it twice"
        if sample.is_aliased(rows[0]):
            raise Unmatched("two of its parameters share their memory")
        failing = {row.param for row in rows}
        sizes = [row.selection.size for row in batch.rows]
        mask = np.repeat([row.param in failing for row in batch.rows], sizes)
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
            wanted = np.where(inputs.grad.value != 0, comparison.expected[WEIGHT].value, weight)
            sums = lost.measure(weight, wanted, batch.observed.after[WEIGHT], dtype, batch.starts)
            lr = inputs.settings.get("lr") or 0.0
            for row, values in zip(batch.rows, sums, strict=True):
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
    counts = np.add.reduceat(comparison.off.astype(int), batch.starts)
    return [batch.rows[index] for index in np.argsort(-counts, kind="stable") if counts[index]]


def _element(row: Row, sampled: int) -> list[int] | None:
    if not isinstance(row.selection, Stride) or not row.shape:
        return None
    dims = row.dims or range(len(row.shape))
    permuted = np.unravel_index(row.selection.position(sampled), [row.shape[dim] for dim in dims])
    return [int(index) for _, index in sorted(zip(dims, permuted, strict=True))]


def _group_check(group: int, parts: list[Judged]) -> GroupCheck:
    worst = float(np.fmax.reduce([np.fmax.reduce(comparison.worst) for _, comparison in parts]))
    if math.isnan(worst):
        return GroupCheck(group=group, state="unchecked", reason="no tolerance was finite")
    expected = actual = 0.0
    with np.errstate(all="ignore"):
        for batch, comparison in parts:
            weight = batch.observed.before.weight.value
            expected += np.square(comparison.expected[WEIGHT].value - weight).sum()
            actual += np.square(batch.observed.after[WEIGHT] - weight).sum()
    return GroupCheck(
        group=group,
        state="mismatch" if worst > 1 else "checked",
        expected_norm=math.sqrt(expected),
        actual_norm=math.sqrt(actual),
        error_ratio=worst,
    )
