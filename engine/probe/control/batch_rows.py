"""Lays out the rows of the paused step's batch for the screen: text, pictures and numbers."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...records.batches import BatchContents, BatchRow, Field, Picture, Piece
from ..script.arguments import IGNORED_LABEL
from ..training.batches import Rows
from ..training.rows import Feed, Microbatch, Named, Part
from .decoders import Decoder, decoded, find_decoder

MAX_ROWS = 128
MAX_TOKENS = 4096  # of a row
MAX_NUMBERS = 64
MAX_PIXELS = 32  # along a side
MIN_PIXELS = 8
MIN_RUN = 5  # of one token, such as padding, that is shown once with its count
CONTEXT_TOKENS = 4  # a tokenizer drops the space before the first word that it is given
_FLAT_PICTURES = {784: (1, 28, 28), 3072: (3, 32, 32)}  # as MNIST and CIFAR are given to an MLP
_NOT_TEXT = ("mask", "position", "type_ids", "segment")


class _Found(NamedTuple):
    microbatch: int
    part: Part
    rows: Rows
    row: int

    @property
    def badness(self) -> float:
        loss = self.rows.losses[self.row] if self.rows.losses else 0.0
        return loss if math.isfinite(loss) else math.inf


def batch_contents(
    feed: Feed,
    request: int,
    held: Sequence[Microbatch] = (),
    blamed: Sequence[tuple[int | None, int]] = (),
    may_run_script: bool = True,
) -> BatchContents:
    """Of `held`, or else of what the feed holds. Rows whose losses are not known come in the order
    of `blamed`, which gives a microbatch, if the step has several, and a row."""
    held = held or feed.held
    intact = [microbatch for microbatch in held if not microbatch.was_overwritten]
    found = [
        _Found(microbatch.number, *read, row)
        for microbatch in intact
        if (read := feed.read_now(microbatch.parts))
        for row in range(read[1].size)
    ]
    if not found:
        why = "The script has written over this step's batch."
        if intact or not held:
            why = "No batch was seen: no module or loss function of torch's was given one."
        return BatchContents(request=request, error=why)
    for microbatch, row in reversed(blamed):
        found.sort(key=lambda each: each.row != row or microbatch not in (None, each.microbatch))
    found.sort(key=lambda each: -each.badness)
    text = _Text(may_run_script)
    rows = [_row(each, text) for each in found[:MAX_ROWS]]
    decoder = text.decoder.name if text.decoder else ""
    step = intact[-1].step
    return BatchContents(request=request, step=step, size=len(found), rows=rows, decoder=decoder)


class _Text:
    """Turns tokens into pieces, and looks for the script's decoder at the first need."""

    def __init__(self, may_run_script: bool) -> None:
        self._may_run_script = may_run_script
        self.decoder: Decoder | None = None
        self._has_looked = False

    def pieces(self, ids: list[int], marks: list[bool]) -> list[Piece]:
        if not self._has_looked and ids:
            self._has_looked, self.decoder = True, find_decoder(ids[:1], self._may_run_script)
        pieces, start = [], 0
        lengths = [len(list(run)) for _, run in itertools.groupby(zip(ids, marks, strict=True))]
        long_runs = [n >= MIN_RUN and (at, n) for at, n in enumerate(lengths) for _ in range(n)]
        for (mark, is_long), run in itertools.groupby(zip(marks, long_runs, strict=True)):
            count = len(list(run))
            text = self._text(ids, start, start + (1 if is_long else count))
            pieces.append(Piece(text=f"{text}×{count} " if is_long else text, is_supervised=mark))
            start += count
        return pieces

    def _text(self, ids: list[int], start: int, end: int) -> str:
        if self.decoder:
            decode, first = self.decoder.decode, max(start - CONTEXT_TOKENS, 0)
            before = decoded(decode, ids[first:start]) if start else ""
            whole = decoded(decode, ids[first:end])
            if before is not None and whole is not None and whole.startswith(before):
                return whole[len(before) :]
            if (alone := decoded(decode, ids[start:end])) is not None:
                return alone
        return " " * bool(start) + " ".join(map(str, ids[start:end]))


def _row(found: _Found, text: _Text) -> BatchRow:
    part, rows, row = found.part, found.rows, found.row
    named = [(name, t[row].cpu()) for name, t in part.inputs if t.shape[:1] == (part.size,)]
    target = counted = None
    if part.term and part.target is not None and part.target.shape[:1] == part.term.shape[:1]:
        target = _row_of(part.target, part.size, row)
        if part.term.is_over_classes:
            counted = _row_of(part.term.counted(), part.size, row)
    return BatchRow(
        microbatch=found.microbatch,
        row=row,
        sample=rows.samples[row] if rows.samples else None,
        loss=rows.losses[row] if rows.losses else None,
        share=rows.shares[row] if rows.shares else None,
        fields=_fields(named, target, counted, text),
    )


def _row_of(tensor: Tensor, size: int, row: int) -> Tensor:
    """Its batch and time may have been flattened."""
    return (tensor if len(tensor) == size else tensor.unflatten(0, (size, -1)))[row].cpu()


def _fields(
    named: Named, target: Tensor | None, counted: Tensor | None, text: _Text
) -> list[Field]:
    labels = dict(named).get("labels")
    if labels is not None:  # the model has made the loss's target from them
        target, counted = labels, labels != IGNORED_LABEL if _is_tokens(labels) else None
    named = _titled([(name, tensor) for name, tensor in named if name != "labels"], target)
    fields, target_name = [], "target" if labels is None else "labels"
    for name, tensor in sorted(named, key=lambda each: _is_auxiliary(each[0])):
        if not _is_tokens(tensor) or _is_auxiliary(name):
            fields.append(_values(name, tensor))
            continue
        ids, marks = tensor.tolist(), None
        if target is not None and counted is not None and _is_tokens(target):
            if merged := _merged(ids, target.tolist(), counted.tolist()):
                (ids, marks), target = merged, None
            elif len(counted) == len(ids):
                marks = counted.tolist()
        fields.append(_tokens(name, ids, marks, text))
    if target is None or any(_is_same(tensor, target) for _, tensor in named):
        return fields
    if not _is_tokens(target) or (counted is None and labels is None):
        return [*fields, _values(target_name, target)]
    # Tags are numbers, and so is any target that has one for each token of the input.
    is_aligned = any(field.supervised is not None for field in fields)
    kept = target if counted is None else target[counted]
    if is_aligned or not any(field.pieces for field in fields):
        return [*fields, _values(target_name, kept)]
    return [*fields, _tokens(target_name, kept.tolist(), [True] * len(kept), text)]


def _titled(named: Named, target: Tensor | None) -> Named:
    """A model that computes its own loss is given the target too, after its input."""
    named = [*named[:1], *((name, t) for name, t in named[1:] if not _is_same(t, target))]
    if len(named) == 1 and not named[0][0].isidentifier():
        return [("input", named[0][1])]
    return [(f"input {name}" if name[:1].isdigit() else name, tensor) for name, tensor in named]


def _is_same(tensor: Tensor, target: Tensor | None) -> bool:
    return target is not None and tensor.dtype == target.dtype and torch.equal(tensor, target)


def _is_tokens(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32) and tensor.dim() == 1 and len(tensor) > 1


def _is_auxiliary(name: str) -> bool:
    return any(word in name for word in _NOT_TEXT)


def _merged(
    ids: list[int], target: list[int], counted: list[bool]
) -> tuple[list[int], list[bool]] | None:
    """The tokens with their marks, if the target is the input itself or its next tokens."""
    for shift in (1, 0):
        pairs = zip(ids[shift:], target, counted, strict=False)
        is_same = all(given == wanted for given, wanted, counts in pairs if counts)
        if is_same and len(ids) - shift <= len(target) <= len(ids):
            marks = [False] * shift + counted
            if len(marks) > len(ids) and marks[-1]:
                return [*ids, target[-1]], marks
            return ids, marks[: len(ids)]
    return None


def _tokens(name: str, ids: list[int], marks: list[bool] | None, text: _Text) -> Field:
    pieces = text.pieces(ids[:MAX_TOKENS], (marks or [False] * len(ids))[:MAX_TOKENS])
    pieces += [Piece(text=" …")] * (len(ids) > MAX_TOKENS)
    supervised = None if marks is None else sum(marks)
    return Field(name=name, shape=[len(ids)], pieces=pieces, supervised=supervised)


def _values(name: str, tensor: Tensor) -> Field:
    values = tensor.detach().double()
    finite = values[values.isfinite()]
    low, high = (finite.min().item(), finite.max().item()) if len(finite) else (None, None)
    picture = _picture(values, low or 0.0, high or 0.0)
    return Field(
        name=name,
        shape=list(tensor.shape),
        picture=picture,
        numbers=[] if picture else values.flatten()[:MAX_NUMBERS].tolist(),
        are_whole=not tensor.is_floating_point(),
        low=low,
        high=high,
        bad=values.numel() - len(finite),
    )


def _picture(values: Tensor, low: float, high: float) -> Picture | None:
    if values.dim() == 1 and len(values) in _FLAT_PICTURES:
        values = values.view(_FLAT_PICTURES[len(values)])
    elif values.dim() == 2:
        values = values[None]
    elif values.dim() == 3 and values.shape[2] <= 4 < len(values):
        values = values.permute(2, 0, 1)
    if values.dim() != 3 or min(values.shape[1:]) < MIN_PIXELS:
        return None
    values = values[:3] if len(values) in (3, 4) else values.mean(0, keepdim=True).expand(3, -1, -1)
    scale = min(MAX_PIXELS / max(values.shape[1:]), 1)
    height, width = (max(round(side * scale), 1) for side in values.shape[1:])
    small = functional.adaptive_avg_pool2d((values - low) / (high - low or 1), (height, width))
    levels = torch.where(small.isfinite().all(0), 1 + 254 * small, 0).round().to(torch.uint8)
    return Picture(width=width, pixels=bytes(levels.permute(1, 2, 0).flatten().tolist()))
