"""Ranks or workers get the same samples, or a shuffled loader repeats its order."""

import math
from collections.abc import Hashable
from typing import Any

from ..bounded import BoundedDict
from ..records.batches import BatchDigests, LoaderInfo, RepeatedByWorkers, RepeatedOrder
from ..records.loop import Step
from .base import Context, Rule
from .rank_divergence import LOCKSTEP_STEPS
from .replicas import TOLERANCES

PASSES = 3  # a warm-up, or a `set_epoch` at the end of the loop, makes two alike
MIN_SAMPLES = 8  # fewer could come in one order by chance
MIN_BATCHES = 4  # different ones that ranks or workers share
WORKERS_SHARE = 0.45  # of the batches; two workers repeat half of them, and more workers more
EARLY_STEPS = 16  # of each optimizer, which show whether undeclared ranks hold replicas
MAX_KEPT = 1024
_IF_MEANT = "If that is meant, pass --ignore repeated-data."

Read = RepeatedOrder | RepeatedByWorkers | BatchDigests | Step


class RepeatedData(Rule):
    name = "repeated-data"
    summary = "ranks or workers get the same samples, or a shuffled loader repeats its order"
    across_ranks = True
    reads = (RepeatedOrder, RepeatedByWorkers, BatchDigests, Step)
    compares = (BatchDigests, Step)
    explanation = f"""\
The first batches of each pass over a DataLoader are compared, as the loader gives them out. Only
loaders whose batches feed backwards count. There are three forms:

- A loader that shuffles began {PASSES} passes over the same data in the same order, and trained the
  same weights on. Call `sampler.set_epoch(epoch)`, or do not seed again in each epoch.
- Its workers give the same batches. Split an `IterableDataset` by `get_worker_info()`, and seed a
  dataset's own random generator in each worker.
- Ranks that hold replicas of the whole model train on the same batches. Use a `DistributedSampler`.

It stays quiet for a loader that does not shuffle, a full batch, one batch that is used again,
validation, tensor-parallel ranks, and ranks that each keep a share of the same batches.

It cannot see data that comes from no DataLoader, workers that share only the random numbers of
their augmentation, ranks whose shuffles differ, or ranks that hold shards, as under FSDP.
"""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._digests: BoundedDict[Hashable, list[int]] = BoundedDict(MAX_KEPT)  # with their ranks
        # By rank: each early step's loss, weight norm and delta norm.
        self._early: dict[int, dict[tuple[int, int], tuple[Any, float, float]]] = {}

    def observe(self, record: Read) -> None:
        if isinstance(record, Step):
            if record.track_step < EARLY_STEPS and record.weight_norm and record.delta_norm:
                early = self._early.setdefault(record.rank, BoundedDict(MAX_KEPT))
                numbers = record.loss, record.weight_norm, record.delta_norm
                early[record.track, record.track_step] = numbers
        elif isinstance(record, RepeatedOrder):
            self._order(record)
        elif isinstance(record, RepeatedByWorkers):
            self._workers(record)
        elif len(set(record.digests)) >= MIN_BATCHES:
            ranks = self._digests.setdefault((record.loader, *record.digests), [])
            peers = [rank for rank in ranks if self._are_replicas(record, rank)]
            ranks += {record.rank}.difference(ranks)
            if peers:
                self._ranks(record, sorted([*peers, record.rank]))

    def _are_replicas(self, record: BatchDigests, other: int) -> bool:
        if other == record.rank:
            return False
        if record.replica_ranks is not None:
            return other in record.replica_ranks
        own, theirs = self._early.get(record.rank, {}), self._early.get(other, {})
        pairs = [(own[key], theirs[key]) for key in own.keys() & theirs.keys()]
        is_equal = all(
            math.isclose(a[1], b[1], rel_tol=TOLERANCES["weight"])
            and math.isclose(a[2], b[2], rel_tol=TOLERANCES["update"])
            for a, b in pairs
        )
        return is_equal and sum(a[0] != b[0] for a, b in pairs) >= LOCKSTEP_STEPS

    def _order(self, record: RepeatedOrder) -> None:
        if record.passes < PASSES or record.samples < MIN_SAMPLES:
            return
        loader = record.loader
        self._report(
            record,
            f"{_name(loader)} shuffles, but has given its samples in the same order in "
            f"{record.passes} passes, so each epoch has the same batches.",
            f"{loader.sampler} began each of them with the same {record.samples} samples",
            "Call sampler.set_epoch(epoch) before each pass."
            if loader.is_distributed
            else "Seed once, before the loop over the epochs, and keep the loader's generator.",
        )

    def _workers(self, record: RepeatedByWorkers) -> None:
        if record.repeats < max(MIN_BATCHES, WORKERS_SHARE * record.batches):
            return
        loader = record.loader
        self._report(
            record,
            f"{_name(loader)} has {loader.workers} workers that give the same batches, so the "
            "model trains on each several times in a row.",
            f"{record.repeats} of the first {record.batches} batches repeat another worker's",
            "In __iter__, give each worker its own share or seed by get_worker_info().id."
            if loader.is_iterable
            else "Each worker has a copy of the dataset's random generator: seed it in "
            "worker_init_fn, from get_worker_info().seed.",
        )

    def _ranks(self, record: BatchDigests, ranks: list[int]) -> None:
        loader = record.loader
        remedy = "Give the loader a DistributedSampler, or each rank its own share or seed."
        if loader.is_iterable:
            remedy = "In __iter__, give each rank its own share or seed by dist.get_rank()."
        elif loader.is_distributed:
            remedy = "Give the DistributedSampler this process's own rank, and the world size."
        self._report(
            record,
            f"{_name(loader)} gives ranks {ranks[0]} and {ranks[1]} the same batches, although "
            "they hold replicas of one model, so the second adds no data.",
            f"the first {len(record.digests)} batches of a pass are equal on both",
            remedy,
            ranks=ranks,
        )

    def _report(
        self,
        record: RepeatedOrder | RepeatedByWorkers | BatchDigests,
        message: str,
        evidence: str,
        remedy: str,
        **fields: Any,
    ) -> None:
        """One finding for each loader, since a stream that is not split shows in several ways."""
        loader = record.loader
        self.report(
            (loader.place, loader.dataset),
            record.step,
            message,
            place=loader.place,
            subjects=[loader.dataset],
            evidence=[evidence],
            remedy=f"{remedy} {_IF_MEANT}",
            rank=record.rank,
            **fields,
        )


def _name(loader: LoaderInfo) -> str:
    return f"The DataLoader of {loader.dataset}"
