"""Compares the fingerprints of one step. They explain a difference, and never make one: batches
whose rows are in another order may well give the same training."""

import math
from typing import NamedTuple

from ...records.batches import CHECKSUM_BYTES, Role
from ...records.layers import LayerPrints
from ...records.loop import Step
from .differences import Difference, differ, paired, pattern_difference
from .moments import Moment, Update


class Batches(NamedTuple):
    role: int | None = None  # of the first tensor that differs
    name: str = ""
    same_inputs: bool = False  # all of them were read in full
    same_labels: bool = False


def in_batches(a: Moment, b: Moment) -> Batches:
    if not (a.batch and b.batch):
        return Batches()
    ours, theirs = a.batch.tensors, b.batch.tensors
    i, j = (a.step - a.batch.step) * CHECKSUM_BYTES, (b.step - b.batch.step) * CHECKSUM_BYTES
    agreed = 0
    for x, y in zip(ours, theirs, strict=False):
        is_cut_alike = x.form == "whole" or a.backwards == b.backwards
        if (x.role, x.dtype, x.form) != (y.role, y.dtype, y.form) or not is_cut_alike:
            break
        if x.sums[i : i + CHECKSUM_BYTES] != y.sums[j : j + CHECKSUM_BYTES]:
            return Batches(x.role, x.name)
        agreed += 1
    # A further term of the loss has a target of its own, in one run alone.
    unknown = [each for each in (*ours[agreed:], *theirs[agreed:]) if each.role != Role.LABELS]
    is_partial = any(t.role == Role.UNREAD or t.form.startswith("sampled") for t in ours[:agreed])
    same_inputs = agreed > 0 and not unknown and not is_partial
    has_labels = any(each.role == Role.LABELS for each in ours[:agreed])
    return Batches(None, "", same_inputs, has_labels and agreed == min(len(ours), len(theirs)))


class Outputs(NamedTuple):
    layer: str | None = None  # the first that differs; "" for the data that a model was given
    evidence: Difference | None = None
    are_same: bool = False  # all of them


def in_layers(a: Moment, b: Moment, least_gap: float) -> Outputs:
    x, y = a.layers, b.layers
    if not (x and y and _is_sound(x) and _is_sound(y)) or a.backwards != b.backwards:
        return Outputs()

    def apart(i: int, j: int) -> Difference | None:
        norms = Difference("output norm", x.norms[i], y.norms[j])
        if differ(norms.a, norms.b) and norms.relative > least_gap:
            return norms
        patterns = pattern_difference(x.patterns[i], y.patterns[j])
        return patterns if patterns and patterns.gap(0) > least_gap else None

    ours, theirs = range(len(x.names)), range(len(y.names))
    if x.names == y.names:
        first = next((at for at in ours if apart(at, at)), None)
        if first is not None:
            return Outputs(x.names[first], apart(first, first))
    elif apart(ours[-1], theirs[-1]):  # layers may be added, wrapped or renamed, so values decide
        i = next((i for i in ours if all(apart(i, j) for j in (*theirs[i:], *theirs[:i]))), None)
        j = next((j for j in theirs if all(apart(i, j) for i in (*ours[j:], *ours[:j]))), None)
        if j is not None and (i is None or (x.names[i] in y.names and y.names[j] not in x.names)):
            return Outputs(y.names[j])
        if i is not None:
            return Outputs(x.names[i], None if j is None else apart(i, j))
        return Outputs()
    return Outputs(are_same=not (x.truncated or y.truncated))


def _is_sound(prints: LayerPrints) -> bool:
    return 0 < len(prints.names) == len(prints.norms) == len(prints.patterns)


def in_shapes(a: Moment, b: Moment) -> Difference | None:
    """The first weight that has another shape, or that only one run's model has."""
    for i, j in paired([start.model for start in a.starts], [start.model for start in b.starts]):
        if i is None or j is None:
            continue
        ours, theirs = a.starts[i].weights, b.starts[j].weights
        if any(weight.is_shard for weight in (*ours, *theirs)):
            continue
        for m, n in paired([weight.name for weight in ours], [weight.name for weight in theirs]):
            x, y = None if m is None else ours[m], None if n is None else theirs[n]
            if (either := x or y) and (x and x.shape) != (y and y.shape):
                shapes = x and str(x.shape), y and str(y.shape)
                return Difference("shape", *shapes, parameter=either.name)
    return None


def in_settings(a: Update, b: Update, least_gap: float) -> dict[str, Difference]:
    """Of those that both optimizers have. With several groups, the first that differs counts."""
    found = {}
    if a.settings != b.settings:
        shared = ((n, text, b.settings[n]) for n, text in a.settings.items() if n in b.settings)
        found = {name: Difference(name, x, y) for name, x, y in shared if x != y}
    first, second = a.written and a.written.record, b.written and b.written.record
    if isinstance(first, Step) and isinstance(second, Step):
        for name, ours, theirs in (
            ("lr", first.lrs, second.lrs),
            ("weight_decay", first.weight_decays, second.weight_decays),
        ):
            if ours == theirs or not (ours and theirs):
                continue
            if len(ours) != len(theirs):
                ours, theirs = [max(v or 0.0 for v in ours)], [max(v or 0.0 for v in theirs)]
            for x, y in zip(ours, theirs, strict=True):
                if x is not None and y is not None and not math.isclose(x, y, rel_tol=least_gap):
                    found.setdefault(name, Difference(name, x, y))
    return found
