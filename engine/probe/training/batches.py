"""What DataLoaders give out, which of them feed training, and which batch a tensor came from."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ...bounded import BoundedDict
from ...records.base import Place
from ..tensors.fingerprints import Fingerprint, fingerprints, is_telling, spread
from ..tensors.readback import Readback

MAX_LOADERS = 8  # whose latest batches are remembered
MAX_AHEAD = 128  # batches of each; Trainer fetches all those of a step before the first is used
MAX_COMPARED = 12  # tensors of one backward


@dataclass(slots=True, eq=False, kw_only=True)
class _Use:
    given: int = 0  # batches so far; a loader leaves out those of a pass that is known to train
    fed: int = 0  # those of them that a backward followed
    backwards: int = 0  # that followed any
    trains: bool = False  # most feed backwards; it is known from the second backward on

    def credit(self, batches: int) -> None:
        self.fed += batches
        self.backwards += 1
        self.trains |= self.backwards > 1 and 2 * self.fed > self.given


@dataclass(slots=True, eq=False, kw_only=True)
class Loader(_Use):
    """Stands for a DataLoader, and does not keep it alive."""

    id: int
    dataset_id: int  # shared by the loaders of one dataset
    place: Place | None  # where it was first gone through
    dataset: str  # the names of the classes
    sampler: str
    is_iterable: bool
    is_distributed: bool  # its sampler is a DistributedSampler
    shuffles: bool  # its sampler says so
    workers: int
    keeps_order: bool  # a batch's rows are in the order of its indices
    passes: int = 0


@dataclass(slots=True, eq=False)
class Pass(_Use):
    """One iteration over a loader, which is often an epoch."""

    loader: Loader
    number: int = field(default=0, kw_only=True)
    is_complete: bool = field(default=False, kw_only=True)  # the loader has run out


class LoadedBatch(NamedTuple):
    """A DataLoader has given out a batch, which the script may be fetching ahead. A check may keep
    all of this but `content`."""

    loader: Loader
    loader_pass: Pass
    position: int  # in that pass, from 0
    indices: Sequence[int] | None  # into the loader's dataset
    worker: int | None
    content: Any


class Rows(NamedTuple):
    """Of the batch behind one backward."""

    losses: list[float]  # each row's mean, over its tokens or elements that count
    samples: list[int] | None  # their dataset indices
    shares: list[float]  # of the batch's loss, in which a row with more tokens weighs more
    size: int = 0


# A batch's indices, if its rows are in their order, and its tensors.
_Remembered = tuple[Sequence[int] | None, list[Fingerprint]]


class Batches:
    def __init__(self) -> None:
        self.on_new_pass: list[Callable[[], None]] = []
        # Of each pass that is not known to train: how many batches the next backward may be for.
        self.unused: BoundedDict[Pass, int] = BoundedDict(MAX_LOADERS)
        self.grad_modes: set[bool] = set()  # of the module calls since the latest batch
        self._recent: BoundedDict[Loader, deque[_Remembered]] = BoundedDict(MAX_LOADERS)

    def loaded(
        self, current: Pass, indices: Sequence[int] | None, worker: int | None, content: Any
    ) -> LoadedBatch:
        loader, position = current.loader, current.given
        if not position:
            self._begin(current)
        current.given = position + 1
        if self.unused or not current.trains:
            self._count(current)
        if indices and (recent := self._recent.get(loader)) is not None:
            recent.append((indices if loader.keeps_order else None, fingerprints(content)))
        return LoadedBatch(loader, current, position, indices, worker, content)

    def _begin(self, current: Pass) -> None:
        loader = current.loader
        current.number = loader.passes
        loader.passes += 1
        if len(self._recent) == MAX_LOADERS:  # loaders for validation may be made again and again
            trained = [each for each in self._recent if each.trains]
            for each in trained[1 - MAX_LOADERS // 2 :]:
                self._recent.move_to_end(each)
        self._recent[loader] = self._recent.get(loader) or deque(maxlen=MAX_AHEAD)
        for listener in self.on_new_pass:
            listener()

    def _count(self, current: Pass) -> None:
        if True in self.grad_modes:  # the earlier batches went through a model, with no backward
            self.unused.pop(current, None)
        elif self.grad_modes:
            self.unused.clear()
        self.grad_modes.clear()
        if not current.trains:
            current.loader.given += 1
            self.unused[current] = self.unused.get(current, 0) + 1

    def stand_in(self, indices: Sequence[int] | None, content: Any) -> None:
        """For a replay: these tensors have taken the place of what the loaders gave."""
        for recent in self._recent.values():
            recent.clear()
            recent.append((indices, fingerprints(content)))

    def pass_ended(self, current: Pass) -> None:
        current.is_complete = True
        if not current.backwards and current.given > 2:  # more than were fetched ahead
            self.unused.pop(current, None)

    def backward_began(self) -> None:
        """It need not be called while nothing is `unused`."""
        self.grad_modes.clear()
        while self.unused:
            current, batches = self.unused.popitem()
            current.credit(batches)
            current.loader.credit(batches)
            current.loader.trains |= current.trains

    def identify(
        self,
        tensors: Sequence[Tensor],
        rows: int,
        readback: Readback,
        then: Callable[[list[int] | None], None],
    ) -> None:
        """`then` gets the dataset indices of the one batch of so many rows that these plain tensors
        came from. Values decide, since the order of calls does not tell what was fetched ahead."""
        batches = [batch for recent in self._recent.values() for batch in recent]
        sizes = {each.shape.numel() for _, prints in batches for each in prints}
        compared = [tensor for tensor in tensors if tensor.numel() in sizes][:MAX_COMPARED]
        options = [_Options(tensor, batches) for tensor in compared]
        decide = functools.partial(_decide, batches, options, rows, then)
        readback.later([spread(tensor) for tensor in compared], decide)


class _Options:
    """The remembered batches that one tensor may have come from, by their place in a list."""

    def __init__(self, tensor: Tensor, batches: list[_Remembered]) -> None:
        count, self._dtype = tensor.numel(), tensor.dtype
        self._same_size = [
            (at, each)
            for at, (_, prints) in enumerate(batches)
            for each in prints
            if each.shape.numel() == count
        ]
        self.same_memory = {at for at, each in self._same_size if each.is_of(tensor)}

    def with_values(self, values: Tensor) -> set[int]:
        return {at for at, each in self._same_size if each.equals(values, self._dtype)}


def _decide(
    batches: list[_Remembered],
    options: list[_Options],
    rows: int,
    then: Callable[[list[int] | None], None],
    arrays: list[Tensor],
) -> None:
    matches = [
        each.same_memory or (each.with_values(values) if is_telling(values) else set())
        for each, values in zip(options, arrays, strict=True)
    ]
    found = [match for match in matches if match]
    agreed = [batches[at] for at in set.intersection(*found)] if found else []
    answers = {tuple(indices or ()) for indices, _ in agreed}
    indices = answers.pop() if len(answers) == 1 else ()
    is_by_rows = all(any(p.shape[:1] == (rows,) for p in prints) for _, prints in agreed)
    then(list(indices) if len(indices) == rows and is_by_rows else None)
