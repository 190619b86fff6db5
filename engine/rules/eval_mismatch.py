from collections.abc import Hashable

from ..bounded import BoundedDict
from ..records.base import Place
from ..records.evaluations import (
    EvaluatedInputs,
    EvaluatedNorms,
    InputScale,
    NormFit,
    PassInputs,
)
from .base import Context, Rule

# Augmentation changes the spread within a row by up to 2 times, and a lost or doubled
# normalization by 4 or more. Shrunken latents change it too, but leave the mean where it was.
OTHER_SPREAD = 3.0
OTHER_MEAN = 0.3  # in training's standard deviations
FAR_SPREAD = 20.0  # as between bytes and fractions; the mean does not matter then
STEADY_SPREAD = 1.5  # between the batches of a pass
TELLING_ROWS = 8  # a batch of so many that fits clears its pass
# `randn` and `rand`, by mean and deviation, as an export or a benchmark gives them to a model.
DUMMIES = ((0.0, 1.0), (0.5, 0.289))
DUMMY_TOLERANCE = 0.2  # of the deviation

# Shuffled batches lie within 0.3 of their own deviations of the running mean.
FAR_SHIFT = 1.0
OTHER_VARIANCE = 4.0
SETTLED = 5.0  # updates times momentum: under 1% of the initial statistics is left
MAX_LAYERS = 1024


class EvalMismatch(Rule):
    name = "eval-mismatch"
    summary = (
        "evaluation gets inputs on another scale than training, "
        "or batch norm's statistics do not fit it"
    )
    reads = (EvaluatedInputs, EvaluatedNorms)
    superseded_by = ("wrong-labels",)  # batches of one class are what misleads batch norm then
    explanation = """\
Validation is far worse than training for a reason that is not overfitting.

**Inputs.** At the first layer with weights, the spread within a sample is over 3 times larger or
smaller than in training and the mean has moved too, or the spread is over 20 times off. A
normalization is missing on one side, or is applied twice. The finding is withdrawn once any pass
over held-out data fits, so a robustness test beside a normal validation is fine. Constants that
differ by less than 3 times go unnoticed, and so do the inputs of a compiled model.

**Batch norm.** In eval mode it uses its running statistics. The rule fires if those fit neither the
evaluation nor the single training batches, as when a batch is one image or one domain. It also
fires if they are still exactly 0 and 1 although the layer's weight has moved, as in an averaged
copy that leaves out the buffers.

If the only evaluation is on other data on purpose, use `--ignore eval-mismatch`.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._fitted: BoundedDict[int, None] = BoundedDict(MAX_LAYERS)  # by some pass
        self._keys: BoundedDict[Hashable, Hashable] = BoundedDict(MAX_LAYERS)  # by cause

    def _key(self, kind: str, subject: Hashable, place: Place | None) -> Hashable:
        """A script that builds its model again, as for each fold, has one fault at one line."""
        return self._keys.setdefault((kind, subject), (kind, place or subject))

    def _clear(self, kind: str, subject: Hashable) -> None:
        if key := self._keys.pop((kind, subject), None):
            self.withdraw(key)

    def observe(self, record: EvaluatedInputs | EvaluatedNorms) -> None:
        if isinstance(record, EvaluatedNorms):
            self._judge_norms(record)
            return
        for seen in filter(_fits, record.passes):
            self._fitted[seen.layer_id] = None
            self._clear("inputs", seen.layer_id)
        for seen in record.passes:
            if seen.layer_id not in self._fitted and _is_data(seen):
                self._report_inputs(record.step, seen)

    def _report_inputs(self, step: int, seen: PassInputs) -> None:
        usual, now = seen.in_training[0], seen.pooled
        ratio = now.spread / usual.spread
        times = f"{ratio:.3g} times wider" if ratio > 1 else f"{1 / ratio:.3g} times narrower"
        self.report(
            self._key("inputs", seen.layer_id, seen.place),
            step,
            f"{seen.model} is evaluated on inputs of another scale than it is trained on.",
            place=seen.place,
            concerns=frozenset(),
            subjects=[seen.model, seen.layer],
            evidence=[
                f"in training, {seen.layer} gets {_described(usual)}",
                f"in this pass it gets {_described(now)}",
                f"the values within a sample spread {times}",
            ],
            remedy="Scale and normalize the inputs as in training, and only once. "
            f"If other data is meant, use --ignore {self.name}.",
        )

    def _judge_norms(self, record: EvaluatedNorms) -> None:
        untouched = [fit for fit in record.norms if fit.is_untouched and _is_off(fit)]
        unsteady = [fit for fit in record.norms if fit.training_shift >= FAR_SHIFT]
        misled = [f for f in unsteady if f.updates_times_momentum >= SETTLED and _is_off(f)]
        if not unsteady:
            self._clear("batches", record.model)
        if untouched:
            cause, norms = "untouched", untouched
            message = (
                f"{record.model} is evaluated with the statistics that batch norm starts with."
            )
            evidence = "its weight has moved, but its running mean and variance are still 0 and 1"
            remedy = (
                "Copy or average the buffers along with the parameters, "
                "or refresh them with torch.optim.swa_utils.update_bn."
            )
        elif misled:
            cause, norms = "batches", misled
            message = f"The running statistics of batch norm in {record.model} fit no batch."
            evidence = (
                f"a training batch of {norms[0].training_rows} lies "
                f"{norms[0].training_shift:.2g} of its own deviations from the running mean, "
                "so eval mode computes something that was never trained"
            )
            remedy = "Train on larger, well mixed batches, or use GroupNorm or InstanceNorm."
        else:
            return
        fit = norms[0]
        self.report(
            self._key(cause, record.model, record.place),
            record.step,
            message,
            place=record.place,
            subjects=[record.model, *(each.layer for each in norms)],
            evidence=[
                f"{fit.layer}: {evidence}",
                f"this pass lies {fit.shift:.2g} deviations from the running mean, "
                f"and has {fit.variance_ratio:.2g} times the running variance",
            ],
            remedy=remedy,
        )


def _fits(seen: PassInputs) -> bool:
    scales = [seen.pooled, *(batch for batch in seen.batches if batch.rows >= TELLING_ROWS)]
    return any(_is_alike(scale, usual) for scale in scales for usual in seen.in_training)


def _is_alike(scale: InputScale, usual: InputScale) -> bool:
    ratio = max(scale.spread / usual.spread, usual.spread / scale.spread)
    has_moved = abs(scale.mean - usual.mean) >= OTHER_MEAN * usual.deviation
    return ratio <= (OTHER_SPREAD if has_moved else FAR_SPREAD)


def _is_data(seen: PassInputs) -> bool:
    """It is neither a dummy nor a sampler's noise, which shrinks from call to call."""
    if seen.may_be_dummy and _is_noise(seen.pooled):
        return False
    spreads = [batch.spread for batch in seen.batches]
    is_steady = max(spreads) <= STEADY_SPREAD * min(spreads)
    return seen.is_evaluation or (is_steady and (len(spreads) > 1 or not seen.may_be_dummy))


def _is_noise(scale: InputScale) -> bool:
    return any(
        max(abs(scale.mean - mean), abs(scale.spread - deviation)) <= DUMMY_TOLERANCE * deviation
        for mean, deviation in DUMMIES
    )


def _is_off(fit: NormFit) -> bool:
    is_variance_alike = 1 / OTHER_VARIANCE < fit.variance_ratio < OTHER_VARIANCE
    return fit.shift >= FAR_SHIFT or not is_variance_alike


def _described(scale: InputScale) -> str:
    return f"mean {scale.mean:.3g} and standard deviation {scale.deviation:.3g}"
