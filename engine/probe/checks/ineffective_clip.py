"""Finds lines that clip, although no optimizer step gets the gradients that they clipped.

A clip works if a step uses a backward that came before it. Each line is followed until it has
worked on a few steps in a row.
"""

import functools
import math
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ...records.base import Place
from ...records.schedules import Waste, WastedClip
from ..script.variables import is_a
from ..tensors.norms import Norms, total
from ..training.accumulation import PendingBackward
from ..training.check import Check
from ..training.context import MAX_REST_STEPS, Context
from ..training.events import Clip, LiveBackward, LoopCall, OptimizerBuilt, StepFacts
from ..training.parameters import Param

WORKING_STEPS = 3  # a generator works once, and is then used up
WASTED_STEPS = 8
MAX_CALLS = 2_000  # of a line that is neither, such as one for a frozen part
LOOK_STEPS = 3  # between rests, for lines that are new
MAX_SITES = 256


class _Call(NamedTuple):
    limit: float
    params: set[Param]  # empty if no optimizer holds any of its tensors
    waste: Waste  # what will have gone wrong, if no step uses them
    backwards: int  # how many had begun
    latest: PendingBackward | None  # the last of them

    def may_have_worked(self, earliest_used: int) -> bool:
        """Gradients that no step at all has taken may have been copied out."""
        was_stepped_on = self.latest is not None and bool(self.latest.fed)
        return self.waste == "cleared" and (earliest_used <= self.backwards or not was_stepped_on)


@dataclass(slots=True, eq=False)
class _Site:
    place: Place | None
    calls: int = 0
    is_open: bool = True
    waiting: list[_Call] = field(default_factory=list)  # for a step of their parameters
    unclipped: StepFacts | None = None  # the latest step meanwhile that nothing clipped
    working: int = 0  # steps in a row, as is the next
    wasted: int = 0
    first_wasted_step: int = 0
    largest_norm: float = 0.0
    is_reported: bool = False
    # Its parameters, with their norms at its latest call, until the next backward.
    weighed: tuple[set[Param], Norms] | None = None


class IneffectiveClipCheck(Check):
    name = "ineffective-clip"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sites: dict[Place | None, _Site] = {}
        self._open: list[_Site] = []
        self._may_rest_at = LOOK_STEPS
        self._backwards = 0
        self._latest: PendingBackward | None = None
        self._numbers: weakref.WeakKeyDictionary[PendingBackward, int] = weakref.WeakKeyDictionary()

    def loop_call(self, call: LoopCall) -> None:
        if isinstance(call, OptimizerBuilt):  # a new phase may clip on a new line
            self.context.wake()
            self._may_rest_at = self.loop.step + LOOK_STEPS

    def clipped(self, call: Clip) -> None:
        site = self._sites.get(call.place)
        if site is None and len(self._sites) < MAX_SITES:
            site = self._sites[call.place] = _Site(call.place)
            self._open.append(site)
        if site is None or not site.is_open:
            return
        site.calls += 1
        if call.tensors is None or call.limit in (None, math.inf) or site.calls > MAX_CALLS:
            self._close(site)
        else:
            self._clipped(site, float(call.limit or 0), list(call.tensors))

    def _clipped(self, site: _Site, limit: float, tensors: list[Tensor]) -> None:
        if not all(is_a(tensor, Tensor) and tensor.is_leaf for tensor in tensors):
            self._close(site)  # reading `.grad` would warn
            return
        if tensors and not any(tensor.requires_grad for tensor in tensors):
            return
        params, has_gradients = set(), False
        for tensor in tensors:
            param = self.loop.find(tensor)
            has_gradients |= tensor.grad is not None
            if param and (param.master or param).tracks:
                params.add(param.master or param)
            elif tensor.grad is not None:  # the script may update it by hand
                self._close(site)
                return
        waste: Waste = "cleared" if has_gradients else "no gradients"
        if not params:
            waste = "untrained" if tensors else "no tensors"
        call = _Call(limit, params, waste, self._backwards, self._latest)
        self.context.later(self._wait, site, call)
        if has_gradients and 0 < site.wasted < WASTED_STEPS and not site.weighed:
            site.weighed = params, []
            self.context.read_norms(_weights(params), site.weighed[1].extend)

    def _wait(self, site: _Site, call: _Call) -> None:
        site.waiting = [*(c for c in site.waiting if c.params != call.params), call]

    def backward_began(self, backward: LiveBackward) -> None:
        self._backwards, self._latest = self._backwards + 1, backward.facts.pending
        self._numbers[self._latest] = self._backwards
        for site in self._open:
            if site.weighed:
                (params, before), site.weighed = site.weighed, None
                compare = functools.partial(self._weighed_again, site, before)
                self.context.read_norms(_weights(params), compare)
        if not self._open and (now := backward.facts.step) >= self._may_rest_at:
            self.context.rest(steps := min(now // 2, MAX_REST_STEPS))
            self._may_rest_at = now + steps + LOOK_STEPS

    def _weighed_again(self, site: _Site, before: Norms, after: Norms) -> None:
        """If the weights have moved, the script may have applied the clipped gradients itself."""
        if before != after:
            self._close(site)

    def gradients_measured(self, facts: StepFacts) -> None:
        if not (self._open and facts.inputs and facts.active):
            return
        used, active = facts.inputs.used, set(facts.active_params)
        # A backward that came while this check was resting is earlier than any clip that waits.
        earliest = min((self._numbers.get(backward, 0) for backward in used), default=0)
        for site in self._open:
            if site.waiting and facts.norm_before_clip is None:
                site.unclipped = facts
            due = [c for c in site.waiting if not (c.params and c.params.isdisjoint(active))]
            if not due:
                continue
            site.waiting = [call for call in site.waiting if call not in due]
            if any(call.may_have_worked(earliest) for call in due):
                self._worked(site, facts, due[-1])
            elif site.unclipped:
                self._wasted(site, site.unclipped, due[-1])
            site.unclipped = None

    def _worked(self, site: _Site, step: StepFacts, call: _Call) -> None:
        site.working, site.wasted, site.largest_norm = site.working + 1, 0, 0.0
        if site.working == WORKING_STEPS:
            self._close(site)
            if site.is_reported:
                self._report(site, step, call)

    def _wasted(self, site: _Site, step: StepFacts, call: _Call) -> None:
        if not site.wasted:
            site.first_wasted_step = step.step
        site.working, site.wasted = 0, site.wasted + 1
        site.largest_norm = max(site.largest_norm, total(step.grad_norms) or 0.0)
        if site.wasted == WASTED_STEPS and not site.is_reported:
            site.is_reported = True
            self._report(site, step, call)

    def _report(self, site: _Site, step: StepFacts, call: _Call) -> None:
        self.context.emit(
            WastedClip(
                step=site.first_wasted_step,
                track=step.track.id,
                steps=site.wasted,
                limit=call.limit,
                waste=call.waste,
                largest_norm=site.largest_norm,
                place=site.place,
            )
        )

    def _close(self, site: _Site) -> None:
        site.is_open, site.waiting, site.unclipped, site.weighed = False, [], None, None
        self._open = [other for other in self._open if other is not site]


def _weights(params: set[Param]) -> list[Tensor]:
    tracks = sorted({track for param in params for track in param.tracks}, key=lambda t: t.id)
    held = (pair for track in tracks for pair in zip(track.params, track.tensors(), strict=False))
    return [tensor for param, tensor in held if param in params]
