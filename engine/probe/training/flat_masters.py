"""Works out which of a model's parameters an optimizer updates through flat master weights.

Such a parameter joins the master's track, though the optimizer does not hold it: it is `covered`.
"""

from collections.abc import Callable, Sequence, Set

import torch.distributed as dist
from torch import Tensor

from ..tensors.layout_search import find_layout
from ..tensors.readable import readable
from .catalog import Catalog
from .parameters import FlatPlace, Param, Track
from .placement import has_process_group

PARTITION_SHARE = 0.6  # of the model's elements; with less, a rank may hold only a partition
_UNSEEN = "idle parameters and lost or stale gradients behind flat master weights"


def is_wider(master: Tensor, tensor: Tensor) -> bool:
    """Or offloaded: there is a reason to keep such a copy."""
    return master.dtype.itemsize > tensor.dtype.itemsize or master.device != tensor.device


class FlatMasters:
    def __init__(self, catalog: Catalog, unchecked: Callable[[str, str], None]) -> None:
        self._catalog, self._unchecked = catalog, unchecked
        self._explained: set[int] = set()  # masters whose every part has been found

    def declare(self, track: Track, master: Param, params: list[Param]) -> None:
        """For a library that says what its master holds."""
        master.is_flat = True
        self._explained.add(master.id)
        for param in params:
            self._cover(track, param, FlatPlace(master, None))
        self._say_unseen()

    def _cover(self, track: Track, param: Param, place: FlatPlace) -> None:
        param.flat = place
        if track not in param.tracks:
            param.tracks.append(track)
            track.covered.append(param)
            track.announced = False

    def _say_unseen(self, more: str = "") -> None:
        self._unchecked("flat masters", _UNSEEN + more)

    def link(
        self, tracks: Sequence[Track], loose: dict[Param, Tensor], reached: Set[Param]
    ) -> None:
        """A flat master is a wider vector of no model, which no graph reaches."""
        kinds = {(t.dtype, t.device): t for t in loose.values()}.values()
        masters = [
            (track, param, values)
            for track in tracks
            for param, tensor in zip(track.params, track.tensors(), strict=True)
            if not (param.model or param.master_of or param in reached)
            and param.id not in self._explained
            and tensor.dim() == 1
            and any(is_wider(tensor, kind) for kind in kinds)
            and (values := readable(tensor)) is not None
        ]
        if not masters:
            return
        params, tensors = self._candidates(loose, masters[0][2])
        layout = find_layout([values for _, _, values in masters], tensors)
        ranks = dist.get_world_size() if has_process_group() else 1
        held = sum(len(values) for _, _, values in masters)
        needed = sum(tensor.numel() for tensor in loose.values())
        if not layout.spans and held * ranks < needed / 2:
            return  # such as a learnt temperature that this backward has not reached
        self._catalog.announce(params, tensors)
        for _, master, _ in masters:
            master.is_flat = True
        for index, span in layout.spans.items():
            for track, master, _ in (masters[number] for number in span.buffers):
                self._cover(track, params[index], FlatPlace(master, span.offset))
        is_partition = ranks > 1 and held < PARTITION_SHARE * needed
        unknown = range(len(masters)) if is_partition else layout.unexplained
        self._explained.update(m.id for n, (_, m, _) in enumerate(masters) if n not in unknown)
        rest = [index for index in range(len(params)) if index not in layout.spans]
        guessed = rest if unknown else layout.doubtful
        for index in guessed:
            for track, master, _ in (masters[number] for number in unknown or [0]):
                self._cover(track, params[index], FlatPlace(master, None))
        more = ", and whether those hold every parameter" * bool(guessed)
        self._say_unseen(more + "; a step's norms are of this rank's partition" * is_partition)

    def _candidates(
        self, loose: dict[Param, Tensor], master: Tensor
    ) -> tuple[list[Param], list[Tensor]]:
        """In the models' order. A master also holds those that this backward has not reached."""
        everything = self._catalog.called_parameters()
        found = dict(zip(self._catalog.resolve(everything), everything, strict=True)) | loose
        kept = {
            param: values
            for param, tensor in found.items()
            if not (param.tracks and not param.flat or param.master)
            and is_wider(master, tensor)
            and (values := readable(tensor)) is not None
        }
        return list(kept), list(kept.values())
