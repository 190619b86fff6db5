"""The private places at which a DataLoader's passes, indices and batches can be seen."""

import itertools
from collections import deque
from typing import Any

from .features import Feature, has, private
from .patches import Observer, Patches

_MODULE = "utils.data.dataloader"
_Iterator = private(f"{_MODULE}._BaseDataLoaderIter", Feature.LOADERS)
private(f"{_MODULE}._BaseDataLoaderIter._reset", Feature.LOADERS)
_PlainIterator = private(f"{_MODULE}._SingleProcessDataLoaderIter", Feature.LOADERS)
_WorkersIterator = private(f"{_MODULE}._MultiProcessingDataLoaderIter", Feature.LOADERS)
private(f"{_MODULE}._MultiProcessingDataLoaderIter._process_data", Feature.LOADERS)


def observe_loaders(patches: Patches, began: Observer, received: Observer, gave: Observer) -> None:
    """The first argument of each call is the iterator. `began` gets the loader, and may come twice
    before a pass's first batch. `received` gets a worker's batch and, but in older releases, its
    id. `gave` returns the batch."""
    if not has(Feature.LOADERS):
        return
    patches.observe(_Iterator, "__init__", began)
    patches.observe(_Iterator, "_reset", began)  # persistent workers keep their iterator
    patches.observe(_WorkersIterator, "_process_data", received)
    patches.observe(_Iterator, "__next__", gave)


def note_indices(iterator: Any, drawn: deque[Any]) -> None:
    """Once `began` has returned: each batch's indices go to `drawn` as the sampler gives them,
    which for workers is ahead of time. Another package's iterator may look at its sampler's type.
    """
    if type(iterator) in (_PlainIterator, _WorkersIterator) and "_sampler_iter" in vars(iterator):
        iterator._sampler_iter = itertools.filterfalse(drawn.append, iterator._sampler_iter)
