"""Gives parameters their ids and names, without keeping any of them alive.

A strong reference would hold a deleted model's memory, and a weak one breaks `swap_tensors`. So a
parameter is known by `id()`, which is trusted while an optimizer or its module still holds it.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from ...bounded import BoundedDict
from ...records.base import Record
from ...records.loop import ParamInfo, Params
from ..compat.modules import fsdp1_shards, fsdp_pairs
from ..script import naming
from ..script.variables import variable_names
from ..tensors.readable import dtype_name
from .parameters import Model, Param, Track
from .placement import ddp_replicas, ranks_of, shard_and_replica_ranks
from .scheduler import Income, Pace

FREE_SEARCHES = 10  # after these, a script that keeps making models must wait its turn
SEARCH_COST = 4_000.0  # in the scheduler's units; a search takes about 0.15 s
MIN_SWEEP_SIZE = 2048
MAX_LABELS = 10_000
_tracks, _masters = operator.attrgetter("tracks"), operator.attrgetter("master", "flat")


class Catalog:
    def __init__(self, emit: Callable[[Record], None], income: Income) -> None:
        self.roots: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        # Each is called once, when a new model is called or other parameters are looked up.
        self.on_news: list[Callable[[], None]] = []
        self._emit = emit
        self._params: dict[int, Param] = {}
        self._stand_ins: dict[int, weakref.ref[nn.Module]] = {}  # FSDP's, with their units
        self._modules: dict[int, tuple[weakref.ref[nn.Module], str, Model]] = {}
        self._watched: dict[int, Model] = {}
        self._labels: BoundedDict[str, int] = BoundedDict(MAX_LABELS)
        self._ids = itertools.count()
        self._searches = 0
        self._search_pace = Pace(income)
        self._sweep_size = MIN_SWEEP_SIZE

    def note_called(self, model: nn.Module) -> None:
        if id(model) not in self.roots:
            self.roots[id(model)] = model
            self._tell_news()

    def _tell_news(self) -> None:
        while self.on_news:
            self.on_news.pop()()

    def find(self, tensor: Tensor) -> Param | None:
        param = self._params.get(id(tensor))
        if param is None or (param.tracks and not param.flat):
            return param
        if param.is_swapped:
            return param if param.module() is not None else None
        if param.owner:
            return param if param.module_tensor() is tensor else None
        if param.master_of or param.is_flat:  # its optimizer has gone, so the id may be reused
            return None
        return param if param.layout[:1] in ((), (tensor.shape,)) else None

    def optimized(self, tensors: Sequence[Tensor]) -> list[Param] | None:
        """A quicker `resolve`. None unless optimizers hold them all as they are."""
        ids = list(map(id, tensors))
        params: list[Any] = list(map(self._params.get, ids))
        if not (all(params) and all(map(_tracks, params))):
            return None
        if set(map(_masters, params)) != {(None, None)} or self._stand_ins.keys() & ids:
            return None
        self._tell_news()
        return params

    def by_id(self, param_id: int) -> Param | None:
        return next((param for param in self._params.values() if param.id == param_id), None)

    def modules_by_id(self, ids: Sequence[int]) -> list[nn.Module]:
        """Those of them that are in a model, or have been called as one."""
        found = (self._modules[i][0]() if i in self._modules else self.roots.get(i) for i in ids)
        return [module for module in found if module is not None]

    def module_label(self, ids: Sequence[int]) -> str | None:
        """For modules that call one another, outermost first: the path of the innermost one that
        has a path within its model, or else the outermost one's class."""
        known = filter(None, map(self._modules.get, reversed(ids)))
        path = next((path for module, path, _ in known if path and module() is not None), None)
        root = self.roots.get(ids[0]) if ids else None
        return path or (None if root is None else naming.class_name(root))

    def model_of(self, module: nn.Module) -> Model | None:
        known = self._modules.get(id(module))
        return known[2] if known and known[0]() is module else None

    def tracks_of(self, module: nn.Module) -> set[Track]:
        """Those that optimize any of its parameters."""
        found = filter(None, map(self.find, nn.Module.parameters(module)))
        return {track for param in found for track in (param.master or param).tracks}

    def called_parameters(self) -> list[Tensor]:
        roots = list(self.roots.values())
        return list({id(t): t for root in roots for t in nn.Module.parameters(root)}.values())

    def resolve(self, tensors: Sequence[Tensor], fallbacks: Sequence[str] = ()) -> list[Param]:
        """Their entries, made if need be. `fallbacks` name those that nothing else does."""
        self._sweep()
        if self.on_news:
            self._tell_news()
        found = [self.find(tensor) for tensor in tensors]
        if None in found:
            unknown = {id(t): t for t, param in zip(tensors, found, strict=True) if param is None}
            self._define(unknown, dict(zip(map(id, tensors), fallbacks, strict=False)))
            return [self._params[id(tensor)] for tensor in tensors]
        return found  # type: ignore[return-value]

    def shards_for(self, leaves: list[Tensor]) -> list[Tensor]:
        """The same leaves, but FSDP's shards in place of the stand-ins that its graphs hold."""
        units = {id(unit): unit for leaf in leaves if (unit := self._unit_of(leaf)) is not None}
        shards: dict[int, list[Tensor]] = {}
        for unit in units.values():
            for stand_in, shard, _, _ in fsdp_pairs(unit):
                if shard.requires_grad:
                    shards.setdefault(id(stand_in), []).append(shard)
        return [t for leaf in leaves for t in shards.get(id(leaf), [leaf])] if shards else leaves

    def _unit_of(self, leaf: Tensor) -> nn.Module | None:
        if id(leaf) not in self._stand_ins and id(leaf) not in self._params:
            self._stand_ins = {k: unit for k, unit in self._stand_ins.items() if unit() is not None}
            for root in list(self.roots.values()):
                for _, unit in naming.submodules(root):
                    stand_ins = (id(stand_in) for stand_in, *_ in fsdp_pairs(unit))
                    self._stand_ins.update(dict.fromkeys(stand_ins, weakref.ref(unit)))
        known = self._stand_ins.get(id(leaf))
        return known() if known else None

    def announce(self, params: Sequence[Param], tensors: Sequence[Tensor]) -> None:
        """Send the definitions that are new, or that a move or a cast has changed."""
        changed = []
        for param, tensor in zip(params, tensors, strict=True):
            layout = (tensor.shape, tensor.dtype, tensor.device)
            if param.info is None or layout != param.layout:
                param.layout, param.info = layout, _describe(param, tensor)
                changed.append(param.info)
        if changed:
            self._emit(Params(params=sorted(changed, key=lambda info: info.id)))

    def forget_announcements(self) -> None:
        for param in self._params.values():
            param.info = None

    def watch(self, module: nn.Module, name: str) -> None:
        self._watched = {key: m for key, m in self._watched.items() if m.root() is not None}
        model = self._watched[id(module)] = Model(name, weakref.ref(module))
        known = {id(t): p for t in nn.Module.parameters(module) if (p := self.find(t)) is not None}
        self._name_parts(module, model, known)

    def _define(self, unknown: dict[int, Tensor], fallbacks: dict[int, str]) -> None:
        watched = [root for m in self._watched.values() if (root := m.root()) is not None]
        candidates = self._modules_near(unknown)
        fresh = {key: Param(-1, "") for key in unknown}
        waiting = dict(fresh)
        for root in (*watched, *_models_holding(unknown, candidates)):
            if waiting and any(id(tensor) in waiting for tensor in _held(root)):
                self._name_parts(root, self._model_for(root), waiting)
        names = variable_names(unknown[key] for key in waiting) if waiting else {}
        for key, param in waiting.items():
            param.id = next(self._ids)
            param.name = names.get(key) or fallbacks.get(key) or f"tensor {param.id}"
        for module in candidates:
            ranks, replicas = ddp_replicas(module)
            for tensor in replicas:
                if id(tensor) in fresh:
                    fresh[id(tensor)].replica_ranks = ranks
        self._params.update(fresh)

    def _modules_near(self, unknown: dict[int, Tensor]) -> list[nn.Module]:
        """Those that were called; and all, for a model or wrapper that never is, when it is due."""
        called = list(self.roots.values())
        # An earlier search may have found what holds them, as for a GAN's other half in Lightning.
        holders = (model.root() for model in set(map(self.model_of, called)) if model)
        called += [holder for holder in holders if holder is not None]
        covered = unknown.keys() <= {id(tensor) for root in called for tensor in _held(root)}
        is_free = self._searches < (1 if covered else FREE_SEARCHES)
        if not (is_free or self._search_pace.due(SEARCH_COST)):
            return called
        self._searches += 1
        return naming.all_modules() + called

    def _model_for(self, root: nn.Module) -> Model:
        model = self._watched.get(id(root)) or self.model_of(root)
        if model and model.root() is root:
            return model
        label = variable_names([root]).get(id(root)) or naming.class_name(root)
        uses = self._labels[label] = self._labels.get(label, 0) + 1
        return Model(label if uses == 1 else f"{label}#{uses}", weakref.ref(root))

    def _name_parts(self, root: nn.Module, model: Model, waiting: dict[int, Param]) -> None:
        """Takes those that it finds out of `waiting`. Ids follow the order of the model."""
        paths = {id(module): (path, module) for path, module in naming.submodules(root)}
        order = {id(module): at for at, module in enumerate(nn.Module.modules(root))}
        held: Iterable[tuple[str, Tensor, nn.Module]] = (
            entry for _, module in paths.values() for entry in naming.own_parameters(module)
        )
        for path, module in paths.values():
            self._modules[id(module)] = (weakref.ref(module), path, model)
            _note_shards(module, waiting)
        # A registered name wins over one from a plain list, such as DDP's or an RNN's own index.
        ranked = sorted(held, key=lambda e: ("[" in e[0], order.get(id(e[2]), len(order))))
        for name, tensor, holder in ranked:
            if param := waiting.pop(id(tensor), None):
                param.id = param.id if param.id >= 0 else next(self._ids)
                param.name, param.model = naming.join(paths[id(holder)][0], name), model
                param.owner, param.attribute, param.info = weakref.ref(holder), name, None

    def _sweep(self) -> None:
        if len(self._params) + len(self._modules) > self._sweep_size:
            self._params = {
                key: param
                for key, param in self._params.items()
                if param.tracks or param.module() is not None
            }
            self._modules = {
                k: known for k, known in self._modules.items() if known[0]() is not None
            }
            self._sweep_size = max(MIN_SWEEP_SIZE, 2 * (len(self._params) + len(self._modules)))


def _note_shards(unit: nn.Module, params: dict[int, Param]) -> None:
    for _, shard, _, _ in fsdp_pairs(unit):
        if id(shard) in params:
            params[id(shard)].is_swapped = True
    group, shards = fsdp1_shards(unit)
    ranks = ranks_of(group)
    for shard in shards:
        if id(shard) in params:
            params[id(shard)].shard_ranks = ranks


def _models_holding(tensors: dict[int, Tensor], candidates: list[nn.Module]) -> list[nn.Module]:
    """The largest first, and then in the order of the tensors, so that ids always repeat."""
    positions = {key: position for position, key in enumerate(tensors)}
    ranked = []
    for model, size in naming.models_among(candidates):
        if held := [positions[id(tensor)] for tensor in _held(model) if id(tensor) in positions]:
            ranked.append((-size, min(held), model))
    return [entry[2] for entry in sorted(ranked, key=lambda entry: entry[:2])]


def _held(root: nn.Module) -> Iterable[Tensor]:
    return (t for _, part in naming.submodules(root) for _, t, _ in naming.own_parameters(part))


def _describe(param: Param, tensor: Tensor) -> ParamInfo:
    shard_ranks, replica_ranks = shard_and_replica_ranks(tensor)
    return ParamInfo(
        id=param.id,
        name=param.name,
        model=param.model.label if param.model else "",
        shape=[] if tensor.is_nested else list(tensor.shape),
        dtype=dtype_name(tensor.dtype),
        device=str(tensor.device),
        kind="parameter" if param.model or isinstance(tensor, nn.Parameter) else "tensor",
        master_of=param.master_of.id if param.master_of else None,
        shard_ranks=shard_ranks or param.shard_ranks,
        replica_ranks=replica_ranks or param.replica_ranks,
    )
