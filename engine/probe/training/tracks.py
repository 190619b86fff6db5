"""Optimizers, the parameters that each holds, and the master weights among them."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...bounded import BoundedDict
from ...records import loop
from ...records.base import Place, Record
from ..compat.compiler import never_compiled
from ..compat.deepspeed import Partition
from ..tensors.readable import readable
from .catalog import Catalog
from .flat_masters import FlatMasters, is_wider
from .parameters import Param, Track, Turn, tensors_of
from .placement import ranks_of

MAX_REFRESHED = 64  # the newest tracks are searched again for a parameter that none holds
MAX_NAMES = 4096
# A search for names reads whole models, so more new optimizers than this share one.
MAX_NAMED_APART = 4


class Tracks:
    def __init__(
        self,
        catalog: Catalog,
        emit: Callable[[Record], None],
        unchecked: Callable[[str, str], None],
    ) -> None:
        self.on_settle: list[Callable[[], None]] = []  # each is called once
        self.version = 0  # changes whenever a parameter joins or leaves a track
        self._catalog, self._emit = catalog, emit
        self._flat = FlatMasters(catalog, unchecked)
        self._by_optimizer: dict[int, Track] = {}  # one with a `turn` is under its master's id
        self._has_turns = False
        self._wrapped: dict[int, weakref.ref[Any]] = {}  # by an inner optimizer's id: its wrapper
        self._new: list[Track] = []
        self._dead: list[Track] = []
        self._ids = itertools.count()
        self._names: BoundedDict[str, int] = BoundedDict(MAX_NAMES)
        self._unclaimed: list[Param] = []

    def __iter__(self) -> Iterator[Track]:
        return iter(list(self._by_optimizer.values()))

    def register(self, optimizer: Any, place: Place | None) -> Track:
        """Called as the optimizer is built, when it has no groups yet."""
        return self._register(id(optimizer), optimizer, place)

    def _register(self, key: int, optimizer: Any, place: Place | None) -> Track:
        if key not in self._by_optimizer:

            @never_compiled
            def died(_: Any) -> None:  # may run at any point, on any thread
                if gone := self._by_optimizer.pop(key, None):
                    self._dead.append(gone)

            self._by_optimizer[key] = Track(weakref.ref(optimizer, died), place)
            self._new.append(self._by_optimizer[key])
        return self._by_optimizer[key]

    def of(self, optimizer: Any) -> Track:
        """Its track, up to date. An optimizer that another one wraps shares that one's track."""
        self.settle()
        if self._has_turns:
            held = tensors_of(optimizer.param_groups)
            if len(held) == 1 and id(held[0]) in self._by_optimizer:
                return self._by_optimizer[id(held[0])]
        while id(optimizer) in self._wrapped and _holds(
            outer := self._wrapped[id(optimizer)](), optimizer
        ):
            optimizer = outer
        track = self._by_optimizer.get(id(optimizer)) or self.register(optimizer, None)
        self._refresh(track)
        return track

    def behind(self, wrapper: Any) -> Track | None:
        """The track of an optimizer, or of whatever shows an optimizer's groups as its own."""
        if id(wrapper) in self._by_optimizer:
            return self.of(wrapper)
        tensors = tensors_of(getattr(wrapper, "param_groups", ()))
        param = self._catalog.find(tensors[0]) if tensors else None
        return param.tracks[-1] if param and param.tracks else None

    def settle(self) -> None:
        """Take in the optimizers that were built or deleted since the last event."""
        while self._dead:
            self._release(self._dead.pop())
        while self.on_settle:
            self.on_settle.pop()()
        if not self._new:
            return
        new, self._new = self._new, []
        for outer in (track.optimizer() for track in new):
            for inner in _attributes(outer):
                if inner is not outer and id(inner) in self._by_optimizer:
                    if _holds(inner, outer) or not _overlap(inner, outer):
                        continue
                    self._wrapped = {k: ref for k, ref in self._wrapped.items() if ref()}
                    self._wrapped[id(inner)] = weakref.ref(outer)
                    self._release(self._by_optimizer.pop(id(inner)))
        new = [track for track in new if id(track.optimizer()) in self._by_optimizer]
        if len(new) > MAX_NAMED_APART:
            tensors = [tensor for track in new for tensor in track.tensors()]
            self._catalog.resolve(tensors, [n for track in new for n in _names(track.groups())])
        for track in new:
            self._refresh(track)
        self._unclaimed = []

    def adopt(self, optimizer: Any, partitions: list[Partition]) -> None:
        """For a library that says which flat masters it has given the optimizer."""
        if not partitions:
            return
        whole = self.register(optimizer, None)
        names = [str(group.get("name", at)) for at, group in enumerate(optimizer.param_groups)]
        for number, part in enumerate(partitions):
            params = self._catalog.resolve(part.params)
            track = whole
            if (in_step := part.groups_in_step) is not None:
                self._has_turns = True
                self._release(self._by_optimizer.pop(id(optimizer), whole))
                track = self._register(id(part.master), optimizer, whole.place)
                groups = [names[group] for group in in_step]
                track.turn = Turn(weakref.ref(part.master), groups, in_step.index(part.group))
                if len(partitions) > 1:
                    track.name = f"{type(optimizer).__name__} part {number}"
            self._refresh(track)
            (master,) = self._catalog.resolve([part.master])
            master.name, master.info = f"flat master {number}", None
            master.shard_ranks = ranks_of(part.process_group)
            self._flat.declare(track, master, params)

    def claim(self, params: list[Param], tensors: Sequence[Tensor]) -> list[Param]:
        """The same parameters, but master weights in place of the tensors that they stand for."""
        loose = [index for index, param in enumerate(params) if _is_loose(param)]
        if loose:
            recent = list(itertools.islice(reversed(self._by_optimizer.values()), MAX_REFRESHED))
            for track in recent:
                self._refresh(track)
            if [params[i] for i in loose] != self._unclaimed:
                self._unclaimed = [params[i] for i in loose]
                for track in recent:
                    self._link_masters(track, {params[i]: tensors[i] for i in loose}, set(params))
                left = {params[i]: tensors[i] for i in loose if _is_loose(params[i])}
                self._flat.link(recent[::-1], left, set(params))
        return [p.master if p.master and p.master.tracks else p for p in params]

    def _link_masters(self, track: Track, loose: dict[Param, Tensor], reached: set[Param]) -> None:
        """A master is a wider or offloaded copy, with equal values, that no graph reaches."""
        by_shape: dict[Any, list[Param]] = {}
        for each in sorted(filter(_is_loose, loose), key=lambda each: each.id):  # the model's order
            by_shape.setdefault(loose[each].shape, []).append(each)
        tensors, linked = track.tensors(), False
        for master, wide in zip(track.params, tensors, strict=True):
            if master in reached or master.master_of or master.is_flat:
                continue
            candidates = by_shape.get(wide.shape, [])
            if param := next((p for p in candidates if _is_copy(wide, loose[p])), None):
                candidates.remove(param)
                param.master, master.master_of = master, param
                master.name, master.model, master.info = param.name, param.model, None
                master.replica_ranks = param.replica_ranks
                track.announced, linked = False, True
        for param in _alike(loose) if linked else ():
            param.started_alike = True

    def _refresh(self, track: Track) -> None:
        groups = track.groups()
        signature = [list(map(id, group["params"])) for group in groups]
        if signature == track.signature:
            return
        params = self._catalog.resolve(tensors_of(groups), _names(groups))
        self._release(track, keeps_covered=True)
        track.signature, track.params, track.announced = signature, params, False
        for param in params:
            if track not in param.tracks:
                param.tracks.append(track)

    def announce(self, track: Track) -> None:
        if track.announced:
            return
        self._refresh(track)
        track.announced = True
        self._catalog.announce(track.params, track.tensors())
        covered = {p: t for p in track.covered if (t := p.module_tensor()) is not None}
        self._catalog.announce(list(covered), list(covered.values()))
        kind = type(track.optimizer()).__name__
        if track.id < 0:
            track.id = next(self._ids)
        if not track.name:
            labels = list(
                dict.fromkeys(p.model.label for p in (*track.params, *covered) if p.model)
            )
            name = labels[0] if len(labels) == 1 else kind
            name = f"{name} {kind}" if name in self._names and name != kind else name
            uses = self._names[name] = self._names.get(name, 0) + 1
            track.name = name if uses == 1 else f"{name}#{uses}"
        ids = (param.id for param in track.params)
        groups = [
            loop.GroupInfo(
                name=str(group.get("name", index)),
                params=list(itertools.islice(ids, len(group["params"]))),
            )
            for index, group in enumerate(track.groups())
        ]
        self._emit(
            loop.Track(
                track=track.id, name=track.name, optimizer=kind, groups=groups, place=track.place
            )
        )

    def _release(self, track: Track, keeps_covered: bool = False) -> None:
        self.version += 1
        while track.covered and not keeps_covered:
            param = track.covered.pop()
            param.tracks.remove(track)
            param.flat = param.flat if param.tracks else None
        for param in track.params:
            if track in param.tracks:
                param.tracks.remove(track)
        track.params, track.signature = [], None

    def forget_announcements(self) -> None:
        self.version += 1
        for track in self:
            track.announced = False


def _names(groups: list[dict[str, Any]]) -> list[str]:
    """For the tensors that no module or variable names."""
    return [
        str(names[at]) if at < len(names) else f"param_groups[{index}][{at}]"
        for index, group in enumerate(groups)
        for names in [group.get("param_names") or ()]
        for at in range(len(group["params"]))
    ]


def _is_loose(param: Param) -> bool:
    return not (param.tracks or (param.master and param.master.tracks))


def _attributes(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "__dict__", {}).values())


def _holds(outer: Any, inner: Any) -> bool:
    return any(value is inner for value in _attributes(outer))


def _overlap(inner: Any, outer: Any) -> bool:
    held = {id(tensor) for tensor in tensors_of(getattr(outer, "param_groups", ()))}
    return all(id(tensor) in held for tensor in tensors_of(getattr(inner, "param_groups", ())))


def _alike(tensors: dict[Param, Tensor]) -> list[Param]:
    """Those whose values are another's too, as far as their sums tell."""
    groups: dict[Any, list[Param]] = {}
    for param, tensor in tensors.items():
        if (values := readable(tensor)) is not None:
            key = values.shape, values.sum(dtype=torch.float32).item()
            groups.setdefault(key, []).append(param)
    return [param for group in groups.values() if len(group) > 1 for param in group]


def _is_copy(master: Tensor, tensor: Tensor) -> bool:
    if not is_wider(master, tensor):
        return False
    wide, narrow = readable(master), readable(tensor)
    return wide is not None and narrow is not None and torch.equal(wide.to(narrow), narrow)
