"""Finds a NaN or Inf at rest: in buffers, and in weights that no update has shown to be bad.

Small buffers are read on every backward, and large ones in turns. All weights and buffers are read
when their model is deleted, when the script ends, and when another fault casts doubt on them.
"""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor
from torch.nn import Module

from ....records.autograd import NonFinite
from ...compat import modules
from ...script import naming
from ...tensors.non_finite import Level, level, looks_like_mask, summarize
from ...tensors.norms import Norms
from ...tensors.packing import SMALL_ELEMENTS
from ...tensors.readable import FLOATING_TYPES, local
from ...training.events import BackwardFacts, LiveBackward
from .reporter import REPEAT, Reporter
from .source.edits import suspects_after
from .source.no_graph import single_line
from .steps import bad_positions
from .writers import buffer_cause

# What a read costs in the scheduler's units, and the share of the income that it may take.
COST_A_TENSOR, COST_AN_ELEMENT, SHARE = 0.1, 1 / 100_000, 0.1
FREE_DELETIONS = 64  # after these, a loop that makes a model for each step must wait its turn
MAX_NAMED = 4


@dataclass(eq=False)
class Held:
    """A weight or buffer, which this does not keep alive."""

    label: str
    owner: Callable[[], Module | None]
    name: str
    is_buffer: bool
    # What it held when first seen: a mask or an observer's Inf, or NaN for "not yet written".
    # Where that is not known, only a NaN counts.
    usual: Level = Level.INF
    is_bad: bool = False
    was_bad_at_first: bool = False

    def tensor(self) -> Tensor | None:
        owner = self.owner()
        registry = modules.buffers if self.is_buffer else modules.parameters
        return None if owner is None else registry(owner).get(self.name)


@dataclass(slots=True)
class _Model:
    root: weakref.ref[Module]
    buffers: list[Held]
    small: list[Held] = field(default_factory=list)  # those that are read on every backward


Key = tuple[int, str]  # the id of a module, and the name of a tensor in it
Entry = tuple[Held, Tensor | None]


class Holdings:
    def __init__(self, reporter: Reporter) -> None:
        self.has_lost_model = False  # one was deleted with a bad value in it
        self._reporter, self._context = reporter, reporter.context
        self._models: dict[int, _Model] = {}  # by id
        self._with_buffers: dict[int, _Model] = {}
        self._buffers: weakref.WeakValueDictionary[Key, Held] = weakref.WeakValueDictionary()
        self._fresh: list[Held] = []  # bad, and not yet reported
        self._follows_report = False  # of a loss that has been bad since the last backward
        self._all_buffers = self._context.pace(share=SHARE)
        self._cost_of_one = 0.0  # of reading the buffers of the dearest model
        self._deletions = self._context.pace(share=SHARE, free_turns=FREE_DELETIONS)

    @property
    def has_bad_buffers(self) -> bool:
        return any(held.is_bad for model in self._with_buffers.values() for held in model.buffers)

    def note(self, root: Module) -> bool:
        """True for a new model. Call it before the model runs, to learn what it starts with."""
        known = self._models.get(id(root))
        if known and known.root() is root:
            return False
        if not (modules.children(root) or modules.parameters(root) or modules.buffers(root)):
            return False  # a loss module, which some loops make anew for each step
        buffers, tensors, are_new = [], [], []
        for key, made, tensor in _tensors_of(root, are_buffers=True):
            held = self._buffers.get(key)  # a part of a model may be called as one too
            if held is None or held.owner() is not made.owner():
                held = self._buffers[key] = made
            buffers.append(held)
            tensors.append(tensor)
            are_new.append(held is made)
        model = self._models[id(root)] = _Model(weakref.ref(root), buffers)
        self._with_buffers.pop(id(root), None)
        if buffers:
            self._with_buffers[id(root)] = model
            sizes = _sizes(tensors)
            model.small = [h for h, n in zip(buffers, sizes, strict=True) if n <= SMALL_ELEMENTS]
            self._cost_of_one = max(self._cost_of_one, _cost(sizes))
            self._context.read_norms(tensors, functools.partial(_learn, model, sizes, are_new))
        return True

    def _all_of(self, root: Module) -> Iterator[Entry]:
        yield from ((made, tensor) for _, made, tensor in _tensors_of(root, are_buffers=False))
        for key, made, tensor in _tensors_of(root, are_buffers=True):
            yield self._buffers.get(key, made), tensor

    def read_buffers(self, backward: BackwardFacts) -> None:
        # A trainer may call only the parts of a model.
        model = backward.params[0].model if backward.params else None
        if model and (root := model.root()) is not None:
            self.note(root)
        if not self._with_buffers:
            return
        if self._all_buffers.due(self._cost_of_one * len(self._with_buffers)):
            chosen = [held for m in self._with_buffers.values() for held in m.buffers]
        else:
            called = self._with_buffers.keys() & self._reporter.loop.called_modules()
            chosen = [held for key in called for held in self._with_buffers[key].small]
        if chosen:
            self._read([(held, held.tensor()) for held in chosen], self._note_fresh)

    def _note_fresh(self, fresh: list[Held], _: bool) -> None:
        self._fresh += fresh

    def _read(self, entries: Iterable[Entry], then: Callable[[list[Held], bool], None]) -> None:
        """`then` gets those that have newly gone bad, and whether all are sound."""
        pairs = list(entries)
        helds = [held for held, _ in pairs]

        def arrived(norms: Norms) -> None:
            bad = [helds[at] for at in bad_positions(norms) if _is_bad(helds[at], norms[at])]
            fresh = list(dict.fromkeys(held for held in bad if not held.is_bad))
            for held in helds:
                held.is_bad = False
            for held in bad:
                held.is_bad = True
            then(fresh, not bad)

        self._context.read_norms([tensor for _, tensor in pairs], arrived)

    def blame_last_report(self) -> None:
        self._follows_report = True

    def report_buffers(self, facts: BackwardFacts, backward: LiveBackward | None) -> None:
        """`backward` is None once its bad loss has been reported, which then is the cause."""
        reporter, follows, self._follows_report = self._reporter, self._follows_report, False
        if self._fresh:
            fresh, self._fresh = self._fresh, []
            cause, first = REPEAT, fresh[0]
            if backward and not (follows or reporter.is_fallout(facts.params)):
                cause = self._at_rest(first)
                if not first.was_bad_at_first and reporter.can_search:
                    cause = buffer_cause(reporter, backward, first.owner(), first.name, cause)
            self._send(cause, fresh, facts.step, facts.microbatch)

    def _at_rest(self, held: Held) -> NonFinite:
        output = summarize(held.tensor(), held.name)
        cause = NonFinite(phase="optimizer", certainty="unknown", culprit="weight", output=output)
        if held.was_bad_at_first:
            return replace(cause, phase="input", certainty="exact")
        return replace(cause, phase="forward") if held.is_buffer else cause

    def _send(self, cause: NonFinite, bad: list[Held], step: int, microbatch: int) -> None:
        cause = replace(cause, holders=[held.label for held in bad[:MAX_NAMED]])
        reached = "buffer" if bad[0].is_buffer else "weight"
        self._reporter.send(cause, step, microbatch, reached, [])

    def _everything(self) -> Iterable[Entry]:
        loop = self._reporter.loop
        roots = [root for m in self._models.values() if (root := m.root()) is not None]
        entries = [entry for root in roots for entry in self._all_of(root)]
        # Weights that no module holds. The script's globals have those that it updates by hand.
        main = getattr(sys.modules.get("__main__"), "__dict__", {})
        loose = [value for value in list(main.values()) if issubclass(type(value), Tensor)]
        for tensor in (*(t for track in loop.tracks for t in track.tensors()), *loose):
            if (param := loop.find(tensor)) and tensor.requires_grad:
                entries.append((Held(param.name, lambda: None, param.name, False), tensor))
        unique: dict[int, Entry] = {}
        for entry in entries:
            unique.setdefault(id(entry[1]), entry)
        return unique.values()

    def confirm_sound(self, then: Callable[[], None]) -> None:
        """Calls back if no weight or buffer holds a bad value."""

        def arrived(fresh: list[Held], is_sound: bool) -> None:
            self._fresh += [held for held in fresh if held.is_buffer]
            if is_sound and not self.has_lost_model:
                then()

        self._read(self._everything(), arrived)

    def sweep_after_report(self) -> None:
        self._sweep(self._everything(), is_explained=True)

    def sweep_at_end(self) -> None:
        self._sweep(self._everything(), self._follows_report)

    def deleted(self, root: Module) -> None:
        if id(root) not in self._models:
            return
        entries = list(self._all_of(root))
        sizes = _sizes(tensor for _, tensor in entries)
        if sizes and (self._reporter.harms or self._deletions.due(_cost(sizes))):
            self._sweep(entries, False, is_lost=True)
        self._models.pop(id(root), None)
        self._with_buffers.pop(id(root), None)

    def _sweep(self, entries: Iterable[Entry], is_explained: bool, is_lost: bool = False) -> None:
        reporter, loop = self._reporter, self._reporter.loop
        when = (loop.step, max(loop.microbatch - 1, 0))

        def arrived(fresh: list[Held], is_sound: bool) -> None:
            self.has_lost_model |= is_lost and not is_sound
            if not fresh or reporter.is_harmed:
                return
            cause = REPEAT if is_explained or reporter.ongoing else self._unexplained(fresh[0])
            self._send(cause, fresh, *when)

        self._read(entries, arrived)

    def _unexplained(self, held: Held) -> NonFinite:
        reporter, tensor, cause = self._reporter, held.tensor(), self._at_rest(held)
        if tensor is None or held.was_bad_at_first or not level(tensor):
            return cause
        traced = reporter.start_search().traced(tensor, cause)
        if traced and traced.certainty == "exact":
            return traced if held.is_buffer else replace(traced, phase="optimizer")
        edits = suspects_after(reporter.backward_place) if tensor.requires_grad else []
        return single_line(edits, replace(cause, culprit="op")) or cause


def _tensors_of(root: Module, are_buffers: bool) -> Iterator[tuple[Key, Held, Tensor | None]]:
    model = naming.class_name(root)
    for path, owner in naming.submodules(root):
        for name, tensor in (modules.buffers if are_buffers else modules.parameters)(owner).items():
            if tensor is None or tensor.dtype in FLOATING_TYPES:
                label = f"{naming.join(path, name)} of {model}"
                yield (id(owner), name), Held(label, weakref.ref(owner), name, are_buffers), tensor


def _learn(model: _Model, sizes: list[int], are_new: list[bool], norms: Norms) -> None:
    for held, size, is_new, norm in zip(model.buffers, sizes, are_new, norms, strict=True):
        if is_new and _is_statistic(held):
            held.usual, held.was_bad_at_first = Level.FINITE, bool(_level(norm))
        elif is_new and size:
            held.usual = _level(norm)
    masks = {held for held, norm in zip(model.buffers, norms, strict=True) if _level(norm)}
    model.small = [held for held in model.small if held not in masks or held.was_bad_at_first]


def _sizes(tensors: Iterable[Tensor | None]) -> list[int]:
    return [0 if (values := local(tensor)) is None else values.numel() for tensor in tensors]


def _cost(sizes: list[int]) -> float:
    return COST_A_TENSOR * len(sizes) + COST_AN_ELEMENT * sum(sizes)


def _level(norm: float | None) -> Level:
    if norm is None or math.isfinite(norm):
        return Level.FINITE
    return Level.NAN if math.isnan(norm) else Level.INF


def _is_statistic(held: Held) -> bool:
    owner = held.owner()
    return owner is not None and modules.is_a(owner, "norm") and held.name.startswith("running_")


def _is_bad(held: Held, norm: float | None) -> bool:
    found = _level(norm)
    if found == Level.INF and held.usual == Level.FINITE and looks_like_mask(held.tensor()):
        held.usual = Level.FINITE if _is_statistic(held) else Level.INF
    return found > held.usual
