"""Compares how each training pass over a loader begins with other passes, workers and ranks."""

import zlib
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...bounded import BoundedDict
from ...records.batches import BatchDigests, LoaderInfo, RepeatedByWorkers, RepeatedOrder
from ..compat.features import Feature
from ..tensors.fingerprints import fingerprint, tensors_of
from ..tensors.readable import is_plain
from ..training.batches import LoadedBatch, Loader, Pass
from ..training.check import Check
from ..training.context import Context
from ..training.events import BackwardFacts, Exit, LiveBackward, ModuleCall
from ..training.placement import has_process_group

BATCHES = 24  # at the start of a pass, or `ROUNDS` from each worker if that is more
ROUNDS = 4
ORDER_INDICES = 32
DIGESTED_PASSES = 3  # of a loader; the first may be for the data's statistics
MAX_DIGESTED = 2048  # batches in a run
MAX_OPEN = 8  # passes
MAX_ORDERS = 32
MAX_TOLD = 8  # passes of one order
MIN_VARIETY = 3  # values that a tensor takes, to count as more than a constant and its last batch
# Ranks that load the same batches may each keep their own share, which is at most about half.
WHOLE_SHARE = 0.6
_UNTIL_WOKEN = 1 << 60  # steps


class _Digest(NamedTuple):
    checksum: int
    rows: int
    elements: int


class _Batch(NamedTuple):
    worker: int
    indices: int | None  # their hash
    tensors: dict[str, _Digest]


class _Order(NamedTuple):
    passes: int
    step: int  # at which the latest of them began
    loss: float | None  # its first


@dataclass(slots=True)
class _Opening:
    """The first batches of one pass, and what the script did with them."""

    is_digested: bool
    has_ranks: bool  # by the script's end, it may have destroyed its process group
    batches: list[_Batch] = field(default_factory=list)
    order: list[int] = field(default_factory=list)
    first: BackwardFacts | None = None
    backwards: int = 0  # from the same line as the first
    inputs: set[tuple[int, int]] = field(default_factory=set)  # the models', as rows and elements


class RepeatedDataCheck(Check):
    name = "repeated-data"
    needs = (Feature.LOADERS,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._open: BoundedDict[Pass, _Opening] = BoundedDict(MAX_OPEN)
        self._orders: BoundedDict[Hashable, _Order] = BoundedDict(MAX_ORDERS)
        self._digested = 0
        context.wake_at_new_passes()

    def batch_loaded(self, batch: LoadedBatch) -> None:
        current, loader = batch.loader_pass, batch.loader
        if not batch.position:
            self._begin(current)
        if (opening := self._open.get(current)) is None:
            return
        is_enough = len(opening.order) >= ORDER_INDICES and not opening.is_digested
        if is_enough or batch.position >= max(BATCHES, ROUNDS * loader.workers):
            if current.trains and opening.backwards >= len(opening.batches):
                self._judge(current)
            return
        if loader.shuffles and batch.indices and len(opening.order) < ORDER_INDICES:
            opening.order += batch.indices[:ORDER_INDICES]
        if opening.is_digested or not batch.position:
            self._digested += opening.is_digested
            worker = (
                batch.position % (loader.workers or 1) if batch.worker is None else batch.worker
            )
            indices = hash(tuple(batch.indices)) if batch.indices else None
            opening.batches.append(_Batch(worker, indices, _digests(batch.content)))

    def _begin(self, current: Pass) -> None:
        loader = current.loader
        for earlier in [each for each in self._open if each.loader is loader or each.is_complete]:
            self._judge(earlier)
        is_shared = loader.workers > 1 or has_process_group()
        is_early = current.number < DIGESTED_PASSES and self._digested < MAX_DIGESTED
        if loader.shuffles or (is_shared and is_early):
            self._open[current] = _Opening(is_shared and is_early, has_process_group())

    def forward_began(self, call: ModuleCall) -> None:
        for opening in self._open.values() if call.grad_enabled else ():
            if opening.is_digested and opening.first is None and len(opening.inputs) < BATCHES:
                data = (t for _, t in tensors_of(call.inputs) if is_plain(t) and t.dim())
                opening.inputs.update((len(t), t.numel()) for t in data if not t.requires_grad)

    def backward_began(self, backward: LiveBackward) -> None:
        for current in [each for each in self._open if each.is_complete and not each.backwards]:
            del self._open[current]
        if not self._open:
            self.context.rest(_UNTIL_WOKEN)
        for opening in self._open.values():
            opening.first = opening.first or backward.facts
            opening.backwards += backward.facts.place == opening.first.place

    def script_ended(self, ending: Exit) -> None:
        for current in list(self._open):
            self._judge(current)

    def _judge(self, current: Pass) -> None:
        opening = self._open.pop(current)
        if not current.trains or (first := opening.first) is None:
            return
        about: dict[str, Any] = {"step": first.step, "loader": _info(current.loader)}
        if opening.order and current.given > 1:
            self._compare_order(current, opening, first, about)
        if not (names := _telling_tensors(opening.batches)):
            return
        digests = [_checksum(batch, names) for batch in opening.batches]
        if repeats := _repeats_among_workers(opening.batches, digests):
            record = RepeatedByWorkers(batches=len(digests), repeats=repeats, **about)
            self.context.emit(record)
        if opening.has_ranks and _is_used_whole(current, opening, names):
            groups = [set(param.replica_ranks) for param in first.params]
            is_declared = any(param.replica_ranks or param.shard_ranks for param in first.params)
            replicas = sorted(set.intersection(*groups)) if is_declared else None
            self.context.emit(BatchDigests(digests=digests, replica_ranks=replicas, **about))

    def _compare_order(
        self, current: Pass, opening: _Opening, first: BackwardFacts, about: dict[str, Any]
    ) -> None:
        """The data is the same if its dataset or the first batch is. A pass that begins with the
        same loss as the last has had its weights put back, as in a sweep."""
        trained = [track.id for track in first.tracks], [param.id for param in first.params[:1]]
        tensors = opening.batches[0].tensors
        sources = [current.loader.dataset_id, *([tuple(tensors.values())] if tensors else [])]
        keys = [(repr(trained), hash(tuple(opening.order)), source) for source in sources]
        last = max(filter(None, map(self._orders.get, keys)), key=lambda o: o.passes, default=None)
        passes = 1 if last is None else last.passes
        if last and last.step != first.step and last.loss != first.loss:
            passes += 1
            if passes <= MAX_TOLD:
                samples = len(set(opening.order))
                self.context.emit(RepeatedOrder(passes=passes, samples=samples, **about))
        for key in keys:
            self._orders[key] = _Order(passes, first.step, first.loss)


def _info(loader: Loader) -> LoaderInfo:
    return LoaderInfo(
        place=loader.place,
        dataset=loader.dataset,
        sampler=loader.sampler,
        is_iterable=loader.is_iterable,
        is_distributed=loader.is_distributed,
        workers=loader.workers,
    )


def _digests(content: Any) -> dict[str, _Digest]:
    prints = ((name, fingerprint(tensor)) for name, tensor in tensors_of(content))
    return {
        name: _Digest(zlib.crc32(each.values.tobytes()), (*each.shape, 1)[0], each.shape.numel())
        for name, each in prints
        if each and each.values is not None
    }


def _telling_tensors(batches: list[_Batch]) -> list[str]:
    """Those that vary. One number a row is left out where there is more, since an id may differ
    between equal samples, and the labels of different samples may be equal."""
    variety = Counter(name for name, _ in {pair for b in batches for pair in b.tensors.items()})
    varying = [name for name in batches[0].tensors if variety[name] >= MIN_VARIETY]
    wide = [name for name, each in batches[0].tensors.items() if each.elements > each.rows]
    return [name for name in varying if name in wide] if wide else varying


def _checksum(batch: _Batch, names: list[str]) -> int:
    return zlib.crc32(repr([batch.tensors.get(name) for name in names]).encode())


def _repeats_among_workers(batches: list[_Batch], digests: list[int]) -> int:
    """The batches that another worker was the first to give, at the same point in its own stream.
    Those that a sampler asks for twice are meant."""
    rounds: Counter[int] = Counter()
    firsts: dict[int, tuple[int, _Batch]] = {}
    repeats = 0
    for batch, digest in zip(batches, digests, strict=True):
        rounds[batch.worker] += 1
        at, first = firsts.setdefault(digest, (rounds[batch.worker], batch))
        is_asked_for = batch.indices is not None and batch.indices == first.indices
        repeats += first is not batch and at == rounds[batch.worker] and not is_asked_for
    return repeats


def _is_used_whole(current: Pass, opening: _Opening, names: list[str]) -> bool:
    """This rank neither skips the other ranks' batches nor takes a slice of each."""
    sizes = [opening.batches[0].tensors[name] for name in names]
    return opening.backwards > WHOLE_SHARE * current.given and any(
        elements == size.elements or (rows == size.rows and elements > WHOLE_SHARE * size.elements)
        for rows, elements in opening.inputs
        for size in sizes
    )
