"""Compares a replayed step with the original, and claims no more than the numbers show."""

import math
from typing import Any, NamedTuple

import torch

from ...records.capsules import Replayed
from . import evidence
from .evidence import Evidence, Match
from .player import Player

# On the same device only a compiler, or another number of threads, rounds otherwise.
CLOSE, CLOSE_ELSEWHERE = 1e-4, 1e-2
_BEST_FIRST: list[Match] = ["exact", "close", "different"]


class Result(NamedTuple):
    """Of one backward of the replay."""

    loss: float | None
    scale: float | None
    evidence: Evidence


def outcome(
    player: Player, results: list[Result], is_bad: bool, why_not: str, world_size: int
) -> Replayed:
    """`why_not` is given if the step did not run to its end."""
    header, kept = player.header, player.microbatches
    is_on_another_device = player.has_begun and header.device != player.restorer.device.type
    is_elsewhere = is_on_another_device or header.world_size != world_size
    known: dict[str, Any] = {
        "step": header.step,
        "was_bad": player.tree["was_bad"],
        "is_bad": is_bad,
        "is_edited": player.is_edited,
        "is_elsewhere": is_elsewhere,
    }
    if why_not:
        return Replayed(match="none", why_not=why_not, **known)
    # Those before a GAN's first update ran with the weights from after it.
    pairs = [
        (original, result)
        for original, result in zip(kept, results, strict=True)
        if original["updates"] == kept[-1]["updates"]
        and (original["is_whole"] or original is kept[-1])
    ]
    matches = [_match(*pair, CLOSE_ELSEWHERE if is_elsewhere else CLOSE) for pair in pairs]
    match = max(matches, key=_BEST_FIRST.index)
    original, result = next(
        (pair for pair in pairs if not math.isfinite(pair[0]["loss"] or 0.0)),
        pairs[-1] if match == "exact" else pairs[matches.index(match)],
    )
    if player.is_edited and is_bad:
        why_not = (
            "the step's inputs and variables are the original's, so an edit to the code that "
            "runs before its first call of a model has not been tried"
        )
    elif match != "exact":
        why_not = _why_not_exact(player, is_on_another_device, is_elsewhere)
    losses = {"loss": result.loss, "original_loss": original["loss"]}
    return Replayed(match=match, why_not=why_not, **losses, **known)


def _match(original: dict[str, Any], result: Result, tolerance: float) -> Match:
    then, now = original["loss"], result.loss
    if then is not None and now is not None:
        # A script's own loss scale is recognised only at the first update.
        scaled = then * (original["scale"] or 1), now * (result.scale or 1)
        found = [evidence.compare_losses(*pair, tolerance) for pair in ((then, now), scaled)]
        match = min(found, key=_BEST_FIRST.index)
        if math.isfinite(then) or match == "different":
            return match
    elif now is not None and math.isfinite(now):
        return "different"  # the original ended before its backward, at a bad value
    if not original["evidence"]:
        return "close"
    return evidence.compare(original["evidence"], result.evidence, tolerance)


def _why_not_exact(player: Player, is_on_another_device: bool, is_elsewhere: bool) -> str:
    header, last = player.header, player.microbatches[-1]
    if player.is_edited:
        return "the code has been edited"
    if is_on_another_device:
        return (
            f"the original ran on {header.device}, which rounds and draws random numbers otherwise"
        )
    if is_elsewhere:
        return f"the original was one of {header.world_size} ranks"
    if not last["is_whole"]:
        return "the script had freed or written over some inputs before they could be kept"
    if not last["evidence"] and not math.isfinite(
        math.nan if last["loss"] is None else last["loss"]
    ):
        return "the original left no finite number to compare"
    if header.torch_version != torch.__version__:
        return f"the original ran on torch {header.torch_version}"
    return "the step depends on something that the capsule lacks, or does not repeat exactly"
