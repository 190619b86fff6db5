"""Finds bad losses that no backward uses: those of skipped batches, and of evaluations.

A loss function of torch's is seen as it returns. A loss written by hand is looked for in the
script's variables, when the loop comes round to the same call of a model with no backward between,
or when a function has returned on its test for NaN. Either kind may yet be part of the next
backward, so it is reported only after that has begun.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from ....records.autograd import NonFinite
from ....records.base import Place
from ...compat import nodes
from ...compat.nodes import Node
from ...graph.walk import walk
from ...script.frames import Frames, place_at, user_frames, user_place
from ...script.variables import variables
from ...tensors.non_finite import level, summarize
from ...tensors.readable import HALF_TYPES, floating, scalar
from ...training.events import LossCall
from . import guards
from .holdings import Holdings
from .losses import LossSearch
from .reporter import MAX_SEARCHES, Reporter
from .samples import Batch

MAX_WAITING = 64  # bad losses; a script that skips every batch never comes to a backward
# A look at the variables waits for the device, as the script's own test does. One that finds
# nothing is paid for, so a loop that calls its model many times a step soon looks but rarely.
LOOK_COST = 200.0
FREE_LOOKS = 16
# The frame of a function that may return on a test for NaN is held from its call of a model to the
# backward. If it does return, that keeps its graph until the next call, so the graph must be small.
MAX_HELD_BYTES = 64 << 20


class _Bad(NamedTuple):
    cause: NonFinite
    place: Place | None  # of the loss; each place is one finding
    node: int | None  # the number of its last node; None in an evaluation
    when: tuple[int, int]


def cause_of(tensor: Tensor, reporter: Reporter, frames: Frames | None = None) -> NonFinite:
    """For a bad tensor that no backward has been run on."""
    cause = NonFinite(phase="forward", certainty="unknown", culprit="outside")
    if edge := nodes.edge_of(tensor):
        work = LossSearch(functools.partial(reporter.start_search, frames=frames), reporter.failed)
        work.search([tensor], walk([edge[0]]).nodes, None)
        work.close()
        return Batch(reporter, [tensor]).blamed(work.cause or cause)
    search = reporter.start_search(frames=frames)
    return search.traced(tensor, cause) or search.constant(tensor, cause)


def believable(cause: NonFinite | None, tensor: Tensor | None) -> NonFinite | None:
    """In half precision any product may overflow, so the source cannot single out an op."""
    if cause is None or cause.certainty != "inferred" or cause.culprit == "data":
        return cause if cause and cause.certainty != "unknown" else None
    is_half = "half" in (cause.op or "") or (tensor is not None and tensor.dtype in HALF_TYPES)
    return None if is_half else cause


def weakly(values: Iterable[Any]) -> list[Callable[[], Tensor | None]]:
    """Parameters are left out, since a weak reference to one would block `swap_tensors`."""
    return [weakref.ref(value) for value in values if type(value) is Tensor]


class UnusedLosses:
    def __init__(self, reporter: Reporter, holdings: Holdings) -> None:
        self.has_guard = False  # the script's source tests for NaN, so it may skip a batch
        self.first_new_node = nodes.next_number()  # no backward or look has seen those from it on
        self.suspect: NonFinite | None = None  # why a model's output was bad in this evaluation
        self._reporter, self._context, self._holdings = reporter, reporter.context, holdings
        self._waiting: list[_Bad] = []
        self._causes: dict[tuple[str | None, Place | None, bool], NonFinite] = {}  # as reported
        self._searches = 0
        self._calls: set[tuple[int, Place | None]] = set()  # of models, since the last backward
        self._frame: FrameType | None = None
        self._may_hold = True
        self._looks = self._context.pace(allowance=FREE_LOOKS * LOOK_COST)

    @property
    def places(self) -> list[Place | None]:
        return [bad.place for bad in self._waiting]

    @property
    def has_skipped(self) -> bool:
        """A loss for training has been bad since the last backward."""
        return any(bad.node is not None for bad in self._waiting)

    def look_for_guard(self) -> None:
        files = (frame.f_code.co_filename for frame in user_frames())
        self.has_guard = self.has_guard or any(map(guards.has_test, files))

    def backward_began(self, saved_bytes: int | None) -> None:
        self._may_hold = (saved_bytes or 0) <= MAX_HELD_BYTES
        self._frame = None

    def backward_ended(self) -> None:
        self.first_new_node = nodes.next_number()
        self._calls.clear()

    def loss_computed(self, call: LossCall) -> None:
        """A loss for each sample may be NaN where the script is about to mask it."""
        loss = scalar(call.loss)
        if loss is None or loss.dim():
            return
        if self._reporter.loop.is_at_hand(loss) and math.isfinite(loss.item()):
            return
        edge = nodes.edge_of(loss)
        if not edge and self._holdings.has_bad_buffers:  # the model may be gone when it arrives
            return
        seen = NonFinite(phase="forward", certainty="unknown", op=call.function, place=call.place)
        bad = _Bad(seen, call.place, edge and nodes.number(edge[0]), self._reporter.now())
        held = weakly([loss] if edge else [loss, *call.arguments.values()])
        self._context.read_numbers([loss], functools.partial(self._loss_arrived, bad, held))

    def _loss_arrived(
        self, bad: _Bad, held: list[Callable[[], Tensor | None]], numbers: list[float]
    ) -> None:
        if math.isfinite(numbers[0]):
            return
        alive = [tensor for reference in held if (tensor := reference()) is not None]
        if bad.node is None:
            self.add(bad, lambda: self._in_evaluation(alive, bad.cause))
        else:
            self.add(bad, lambda: self._in_graph(alive, bad))

    def _in_graph(self, alive: list[Tensor], bad: _Bad) -> NonFinite | None:
        """From an accelerator the value comes late, and the script may hold only a later sum."""
        loss = alive[0] if alive else _newest_bad(_held_losses(bad.node or 0, []))
        return None if loss is None else cause_of(loss, self._reporter)

    def _in_evaluation(self, alive: list[Tensor], seen: NonFinite) -> NonFinite | None:
        search, spoilt = self._reporter.start_search(), [t for t in alive if level(t)]
        if spoilt and (traced := search.traced(spoilt[0], seen)):
            return traced
        if self.suspect or not spoilt:
            return self.suspect
        found = believable(search.constant(spoilt[-1], seen), spoilt[-1])
        return found or replace(seen, output=summarize(spoilt[-1], "tensor"))

    def model_called(self, model: Module) -> None:
        if self._looks.credit < LOOK_COST:
            self._frame = None
            return
        self.release_frame()
        if self._may_hold:
            self._frame = next(filter(_early_returns, user_frames()), None)
        call = (id(model), user_place())
        if call not in self._calls:
            self._calls.add(call)
        elif not self._reporter.is_fallout(()):
            self._look(call[1], [])
            self._calls = {call}

    def release_frame(self) -> None:
        frame, self._frame = self._frame, None
        if frame and frame.f_lineno in _early_returns(frame) and frame not in user_frames():
            if self._looks.credit >= LOOK_COST and not self._reporter.is_fallout(()):
                place = place_at(frame.f_code.co_filename, frame.f_code.co_firstlineno)
                self._look(place, [(frame, frame.f_lineno)])
                self._calls.clear()

    def _look(self, place: Place | None, ended: Frames) -> None:
        """In the variables of the `ended` frames, or else of those that are running."""
        first, self.first_new_node = self.first_new_node, nodes.next_number()
        held = _held_losses(first, ended)
        if held:
            self._context.wait()
        if any(bad.node is not None and bad.node >= first for bad in self._waiting):
            return
        loss = _newest_bad(held)
        if loss is None:
            self._looks.spend(LOOK_COST)
            return
        seen = NonFinite(phase="forward", certainty="unknown", place=place)
        bad = _Bad(seen, place, _number(loss), self._reporter.now())
        self.add(bad, lambda: cause_of(loss, self._reporter, ended))

    def add_evaluation(self, cause: NonFinite, when: tuple[int, int]) -> None:
        """Unless a loss function has shown the same fault."""
        if not self._waiting:
            self.add(_Bad(cause, cause.place, None, when), lambda: cause)

    def add(self, bad: _Bad, search: Callable[[], NonFinite | None]) -> None:
        reporter = self._reporter
        if reporter.is_fallout(()) or reporter.tainted:
            return
        if bad.node is None and (self._holdings.has_bad_buffers or self._waiting):
            return
        alike = (other.cause for other in self._waiting if other.place == bad.place)
        cause = self._causes.get(self._key(bad)) or next(alike, None)
        if cause is None and reporter.can_search and self._searches < MAX_SEARCHES:
            self._searches += 1
            try:
                cause = search()
            except Exception as error:
                reporter.failed(error)
        self._waiting.append(bad._replace(cause=cause or bad.cause))
        if len(self._waiting) > MAX_WAITING:
            latest = self._waiting.pop()
            self.settle((), False)
            self._waiting.append(latest)

    def _key(self, bad: _Bad) -> tuple[str | None, Place | None, bool]:
        return self._reporter.loop.test, bad.place, bad.node is None

    def settle(self, graph: Sequence[Node], is_bad: bool) -> None:
        """Reports those that are no part of a backward with this graph. If its own loss `is_bad`,
        one with no graph was a part too: a teacher's, say, or a reentrant checkpoint's."""
        if not self._waiting:
            return
        used = {*map(nodes.number, graph), *([None] if is_bad else [])}
        waiting, self._waiting, is_new = self._waiting, [], False
        for bad in (bad for bad in waiting if bad.node not in used):
            is_new |= self._key(bad) not in self._causes
            self._causes[self._key(bad)] = bad.cause
            reached = "evaluation" if bad.node is None else "unused loss"
            self._reporter.send(bad.cause, *bad.when, reached, [], "harmless")
            self._holdings.blame_last_report()
        if is_new:
            self._holdings.sweep_after_report()

    def take_used(self) -> NonFinite | None:
        """For a bad loss that went to `autograd.grad`: the cause, if a loss function showed it."""
        used = [bad.cause for bad in self._waiting if bad.node is not None]
        self._waiting = [bad for bad in self._waiting if bad.node is None]
        return used[-1] if used else None

    def forget(self) -> None:
        self._waiting.clear()
        self._frame = None


def _number(tensor: Tensor) -> int:
    edge = nodes.edge_of(tensor)
    return -1 if edge is None else nodes.number(edge[0])


def _early_returns(frame: FrameType) -> frozenset[int]:
    code = frame.f_code
    is_function = code.co_name != "<module>"
    return (
        guards.early_returns(code.co_filename, code.co_firstlineno) if is_function else frozenset()
    )


def _held_losses(first_node: int, ended: Frames) -> list[Tensor]:
    """The single numbers with a graph that the script has made since then, and has in variables."""
    frames = [frame for frame, _ in ended] or user_frames()
    held = (value for frame in frames for value in variables(frame).values())
    numbers = (value for value in held if type(value) is Tensor and value.dim() == 0)
    return [t for t in numbers if _number(t) >= first_node and floating(t) is not None]


def _newest_bad(losses: list[Tensor]) -> Tensor | None:
    """-inf is the score of what is masked."""
    return max((t for t in losses if not t.item() < math.inf), key=_number, default=None)
