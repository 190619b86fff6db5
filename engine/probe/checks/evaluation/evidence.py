"""Turns what the passes of one break saw into the records that the rules judge."""

import statistics
from collections.abc import Iterator

from ....records.base import Record
from ....records.evaluations import (
    EvaluatedInputs,
    EvaluatedInTrainMode,
    EvaluatedNorms,
    InputScale,
    NormFit,
    PassInputs,
)
from .measures import pool_moments, pool_scales
from .models import Habit
from .passes import Pass
from .sight import SeenModes, SeenNorm, Sight

MIN_NORM_VALUES = 32  # of one channel, for a mean and a variance to be worth anything
# A batch of so many rows whose spread is this far from the usual one is no accident.
TELLING_ROWS, OTHER_SPREAD = 8, 2.0


def evidence_of(passes: list[Pass], is_last: bool) -> Iterator[Record]:
    """Their values must have arrived."""
    inputs = []
    for each in passes:
        sight, is_evaluation = each.sight, each.is_evaluation(is_last)
        if sight is None or (each.is_routine and not is_evaluation):
            continue
        if not each.is_of_training_data and (seen := _inputs(each, sight, is_evaluation)):
            inputs.append(seen)
        if is_evaluation or sight.occasion > 1:
            yield from _norms(each, sight)
        modes = sight.modes if is_evaluation and _is_validation(each, sight) else None
        if modes and not _is_meant(each, modes, passes):
            yield _modes(each, sight, modes)
    if inputs:
        yield EvaluatedInputs(step=passes[0].step, passes=inputs)


def _inputs(each: Pass, sight: Sight, is_evaluation: bool) -> PassInputs | None:
    seen = sight.inputs
    usual = list(_usual_scales(seen.habit)) if seen else []
    if not (seen and seen.batches and usual):
        return None
    return PassInputs(
        model=sight.model,
        layer=seen.layer,
        layer_id=seen.habit.id,
        in_training=usual,
        pooled=pool_scales(seen.batches),
        batches=seen.batches,
        is_evaluation=is_evaluation and not each.iterates,
        may_be_dummy=sight.occasion == 1 and not (each.is_scored or each.has_loader),
        place=sight.place,
    )


def _usual_scales(habit: Habit) -> Iterator[InputScale]:
    """A batch that stands out is a scale of its own, since training may have changed its data."""
    for recent in filter(None, habit.scales.values()):
        yield (pooled := pool_scales(recent))
        for scale in recent:
            is_alike = 1 / OTHER_SPREAD < scale.spread / pooled.spread < OTHER_SPREAD
            if scale.rows >= TELLING_ROWS and not is_alike:
                yield scale


def _norms(each: Pass, sight: Sight) -> Iterator[EvaluatedNorms]:
    by_model: dict[str, list[NormFit]] = {}
    for seen in sight.norms.values():
        if seen.habit.shifts and sum(batch.size for batch in seen.batches) >= MIN_NORM_VALUES:
            by_model.setdefault(seen.model, []).append(_fit(seen, each.step))
    for model, norms in by_model.items():
        yield EvaluatedNorms(step=each.step, model=model, norms=norms, place=sight.place)


def _fit(seen: SeenNorm, step: int) -> NormFit:
    pooled, habit = pool_moments(seen.batches), seen.habit
    return NormFit(
        layer=seen.layer,
        shift=pooled.shift,
        variance_ratio=pooled.variance_ratio,
        training_shift=statistics.median(habit.shifts),
        training_rows=habit.rows,
        updates_times_momentum=(step - habit.first_step) * habit.momentum,
        is_untouched=pooled.is_untouched,
    )


def _is_validation(each: Pass, sight: Sight) -> bool:
    """With no loss function, a pass may also draw samples or fill a memory bank."""
    if each.is_routine and each.kind.in_train_mode:
        return False
    is_held_out = each.source is not None and each.batches > 1 and not each.is_of_training_data
    is_sampling = each.iterates or sight.keeps_shape
    return each.is_scored or (is_held_out and sight.is_optimized and not is_sampling)


def _is_meant(each: Pass, modes: SeenModes, passes: list[Pass]) -> bool:
    """It samples predictions, refreshes batch norm, or is compared with a pass in eval mode."""
    if modes.has_repeats:
        return True
    if modes.is_outermost and not each.kind.in_train_mode:  # the script has switched it back on
        return True
    loader, at = each.source and each.source.loader, passes.index(each)
    for index, other in enumerate(passes):
        if other is each or other.kind.lead != each.kind.lead:
            continue
        has_same_loader = (other.source and other.source.loader) is loader
        if other.kind.in_train_mode == each.kind.in_train_mode:
            seen = other.sight and other.sight.modes
            if (loader and has_same_loader) or (seen and seen.inputs & modes.inputs):
                return True
        elif each.kind.in_train_mode:
            refreshes = index > at and "norm" in modes.layers.values()
            if refreshes or (has_same_loader and other.is_evaluation()):
                return True
    return False


def _modes(each: Pass, sight: Sight, modes: SeenModes) -> EvaluatedInTrainMode:
    return EvaluatedInTrainMode(
        step=each.step,
        model=modes.model,
        layers=list(modes.layers),
        batches=each.batches,
        occasion=sight.occasion,
        has_training_size=sight.has_training_size,
        has_dropout="dropout" in modes.layers.values(),
        has_norm="norm" in modes.layers.values(),
        is_unregistered=modes.is_unregistered,
        place=modes.place,
    )
