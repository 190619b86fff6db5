"""The private places at which a DataLoader's passes, indices and batches can be seen."""

from typing import NamedTuple

from .features import Feature, has, private
from .patches import Observer, Patches

_BASE = "utils.data.dataloader._BaseDataLoaderIter"
_WITH_WORKERS = "utils.data.dataloader._MultiProcessingDataLoaderIter"
_Iterator = private(_BASE, Feature.LOADERS)
private(f"{_BASE}._reset", Feature.LOADERS)
private(f"{_BASE}._next_index", Feature.LOADERS)
_WorkersIterator = private(_WITH_WORKERS, Feature.LOADERS)
private(f"{_WITH_WORKERS}._process_data", Feature.LOADERS)


class LoaderObservers(NamedTuple):
    """The first argument of each call is the iterator."""

    began: Observer  # `(loader)`; it may come twice before a pass's first batch
    drew: Observer  # returns the indices of a batch, which workers are given ahead of time
    received: Observer  # `(data, worker)`, where older releases leave out the worker
    gave: Observer  # returns the batch


def observe_loaders(patches: Patches, observers: LoaderObservers) -> None:
    if not has(Feature.LOADERS):
        return
    patches.observe(_Iterator, "__init__", observers.began)
    patches.observe(_Iterator, "_reset", observers.began)  # persistent workers keep their iterator
    patches.observe(_Iterator, "_next_index", observers.drew)
    patches.observe(_WorkersIterator, "_process_data", observers.received)
    patches.observe(_Iterator, "__next__", observers.gave)
