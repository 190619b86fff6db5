"""Sees each batch that a DataLoader gives out, with its dataset indices."""

import contextlib
import functools
import itertools
import weakref
from array import array
from collections import deque
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.utils import data

from ..compat.loaders import note_indices, observe_loaders
from ..compat.modes import unobserved
from ..compat.patches import Observer, Patches, argument
from ..script.frames import user_place
from ..script.numpy_values import numpy_classes
from ..script.variables import attribute, is_a
from ..training.batches import Loader, Pass
from ..training.calls import Calls
from ..training.state import LoopState

MAX_INDICES = 8192  # of one batch; a larger one is a whole data set
MAX_DRAWN = 4096  # batches, which is more than any workers are given ahead
MAX_WRAPPERS = 4  # around a sampler, as of accelerate's and Lightning's
_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_REORDERING = {"sort", "sorted", "argsort", "shuffle", "randperm", "reverse", "reversed", "flip"}


class _Iteration:
    """What is known of one iterator."""

    def __init__(self, loader: Loader) -> None:
        self.current = Pass(loader)
        # The indices of the batches that are still to come. None if they cannot be told.
        self.drawn: deque[Any] | None = None
        self.worker: int | None = None


class _ById(dict[int, Any]):
    """Forgets an entry when its object dies. Unlike a weak dict, it calls no `__hash__`."""

    def add(self, owner: Any, value: Any) -> None:
        key = id(owner)
        self[key] = value, weakref.ref(owner, lambda _: self.pop(key, None))

    def of(self, owner: Any) -> Any:
        return self.get(id(owner), (None,))[0]


def install(patches: Patches, state: LoopState, calls: Calls) -> None:
    loaders, datasets, iterations, numbers = _ById(), _ById(), _ById(), itertools.count(1)

    def loader_of(source: Any) -> Loader:
        if loaders.of(source) is None:
            number = next(numbers)
            if datasets.of(source.dataset) is None:
                with contextlib.suppress(TypeError):  # a list takes no weak reference
                    datasets.add(source.dataset, number)
            loaders.add(source, _describe(source, number, datasets.of(source.dataset) or number))
        return loaders.of(source)

    def beginning(args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        source = argument(args, kwargs, 1, "loader")
        is_watched = is_a(source, data.DataLoader) and not data.get_worker_info()
        return (args[0], source) if is_watched else None

    def began(given: tuple[Any, Any], _: None) -> None:
        iterator, source = given
        loader = loader_of(source)
        iterations.add(iterator, iteration := _Iteration(loader))
        is_in_order = not loader.workers or attribute(source, "in_order") is not False
        if is_in_order and not loader.is_iterable:
            iteration.drawn = deque(maxlen=MAX_DRAWN)
            note_indices(iterator, iteration.drawn)

    def received(args: list[Any], _: Any) -> None:
        if len(args) > 2 and (iteration := iterations.of(args[0])):
            iteration.worker = args[2]

    def asked(args: list[Any], _: Any) -> _Iteration | None:
        if iteration := iterations.of(args[0]):
            state.timing.loader_began()
        return iteration

    def gave(iteration: _Iteration, content: Any) -> None:
        state.timing.loader_ended()
        indices = (_copy_of(iteration.drawn.popleft()) or None) if iteration.drawn else None
        calls.batch_loaded(iteration.current, indices, iteration.worker, content)

    def failed(iteration: _Iteration, error: BaseException) -> None:
        state.timing.loader_ended()
        if isinstance(error, StopIteration):
            state.batches.pass_ended(iteration.current)
        if iteration.current.loader.workers:  # a bad sample uses up its indices, but no timeout
            iteration.drawn = None
        elif iteration.drawn:
            iteration.drawn.clear()

    observers = Observer(beginning, began), Observer(received), Observer(asked, gave, failed)
    observe_loaders(patches, *observers)


def _copy_of(indices: Any) -> Sequence[int] | None:
    if not (type(indices) is list and indices and type(indices[0]) is int):
        indices = _as_numbers(indices)
    try:
        return array("q", indices) if len(indices) <= MAX_INDICES else None
    except (TypeError, OverflowError):
        return None


@unobserved
def _as_numbers(indices: Any) -> list[Any]:
    kinds = (int, *numpy_classes("integer", "ndarray"))

    def is_on_host(value: Any) -> bool:
        return value.is_cpu if type(value) is Tensor else is_a(value, kinds)

    if type(indices) in (list, tuple):
        return list(map(_plain, indices)) if all(map(is_on_host, indices)) else []
    return indices.tolist() if is_on_host(indices) and getattr(indices, "ndim", 0) == 1 else []


def _plain(index: Any) -> Any:
    return index if isinstance(index, int) else index.tolist()


def _describe(source: Any, number: int, dataset_id: int) -> Loader:
    sampler = source
    for _ in range(MAX_WRAPPERS):
        inner = (attribute(sampler, name) for name in ("batch_sampler", "sampler"))
        sampler = next((each for each in inner if hasattr(type(each), "__iter__")), sampler)
    is_distributed = is_a(sampler, data.DistributedSampler)
    is_shuffling = is_distributed and attribute(sampler, "shuffle") is True
    return Loader(
        id=number,
        dataset_id=dataset_id,
        place=user_place(),
        dataset=type(source.dataset).__name__,
        sampler=type(sampler).__name__,
        is_iterable=is_a(source.dataset, data.IterableDataset),
        is_distributed=is_distributed,
        shuffles=is_shuffling or is_a(sampler, _RANDOM_SAMPLERS),
        workers=source.num_workers,
        keeps_order=not _may_reorder(source.collate_fn),
    )


def _may_reorder(collate: Any) -> bool:
    """A `collate_fn` that sorts by length, as for a packed sequence, parts rows from indices."""
    while type(collate) in (functools.partial, MethodType):
        collate = collate.func if type(collate) is functools.partial else collate.__func__
    if type(collate) is not FunctionType:
        collate = attribute(type(collate), "__call__")
    if type(collate) is not FunctionType:
        return False
    names = collate.__code__.co_names
    helpers = (collate.__globals__.get(name) for name in names)
    inner = (each.__code__.co_names for each in helpers if type(each) is FunctionType)
    return not _REORDERING.isdisjoint(itertools.chain(names, *inner))
