"""Finds lines whose graphs pile up although no backward runs through any of them.

Neither the mode nor the number of graphs tells an evaluation that forgot `no_grad` from a rollout
or from integrated gradients. Only their use does, so each graph gets a token that is also a hook.
"""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ....bounded import BoundedDict
from ....records.evidence import UnusedGraphs
from ...compat import modules, nodes
from ...compat.compiler import never_compiled
from ...script import naming
from ...script.call_sites import call_site
from ...script.frames import user_place
from ...script.variables import tensors_in
from ...tensors.readable import local
from ...training.context import Context
from ...training.events import LiveBackward, ModuleCall
from .holders import collect_garbage, holders_of

LIVE_GRAPHS = 10  # where each is dropped at once, 3 at most are alive
MAX_TOKENS = 1024  # alive for one line; a longer chain of touched nodes would be freed by recursion
MAX_PARTS = 32  # that are watched of those that one line calls, so that each has tokens enough
MAX_OUTPUTS = 8
MAX_SITES = 512
PATIENCE_STEPS = 1000  # a graph that waits longer is not waiting for a backward
FEW_CALLS = 8  # between two backwards: watching them all for a while costs little
FIRST_STEPS = 16
MAX_WATCHED_STEPS = 5000
_KEY = "torch_tui_call"


class _Graph(NamedTuple):
    step: int
    part: int  # the id of the module that was called


@dataclass(slots=True, eq=False)
class _Site:
    """The user's lines that lead to a module call."""

    in_train_mode: bool
    is_used: bool = False
    live: dict[int, _Graph] = field(default_factory=dict)  # by the serial number of a token
    limit: int = LIVE_GRAPHS
    # Once that many were alive:
    record: UnusedGraphs | None = None
    first: int = 0  # the serial number of the oldest of them
    is_dropped: bool = False  # that one had died by the latest backward

    def live_of(self, part: int) -> dict[int, int]:
        """One pass through many parts of a model is one graph, so each part is counted alone."""
        return {at: graph.step for at, graph in self.live.copy().items() if graph.part == part}


class _Token:
    """Lives as long as a node of one call's output does, and is called before that node runs."""

    __slots__ = ("serial", "site")

    def __init__(self, site: _Site, serial: int, step: int, part: int) -> None:
        self.site, self.serial = site, serial
        site.live[serial] = _Graph(step, part)

    @never_compiled
    def __call__(self, _: Any) -> None:
        self.site.is_used = True

    @never_compiled
    def __del__(self) -> None:
        self.site.live.pop(self.serial, None)


class UnusedGraphWatch:
    """Of the calls in train mode, it watches only those beyond what a step usually makes."""

    def __init__(self, context: Context) -> None:
        self._context, self._loop = context, context.loop
        self._sites: BoundedDict[Hashable, _Site] = BoundedDict(MAX_SITES)
        self._serials = itertools.count()
        self._suspects: list[_Site] = []
        self._reported: list[_Site] = []
        self._watch_all_until = FIRST_STEPS
        self._usual_calls = 0  # the most that have fed one backward
        # Since the last backward: the calls that need no watching, and what is left of them.
        self._granted = self.free_calls = 0
        self._unused_calls = 0
        self._is_idle = False  # nothing has been watched since then, and nothing is in doubt

    def watch(self, call: ModuleCall, output: Any) -> None:
        module, self._is_idle = call.module, False
        key = (call_site(), module.training)
        site = self._sites.get(key)
        if site is None:
            site = self._sites[key] = _Site(module.training)
            if module.training:  # it may turn out to be called once an epoch
                self._watch_all(self._loop.step)
        if site.is_used:
            return
        self._unused_calls += 1
        is_model = modules.children(module) or modules.parameters(module)  # and no loss function
        if is_model and len(site.live) < MAX_TOKENS:
            if len({id(module), *(graph.part for graph in site.live.copy().values())}) <= MAX_PARTS:
                self._mark(site, call, output)

    def _mark(self, site: _Site, call: ModuleCall, output: Any) -> None:
        tensors = (tensor for _, tensor in tensors_in({"": output}) if local(tensor) is not None)
        edges = map(nodes.edge_of, tensors)
        found = {edge[0] for edge in itertools.islice(filter(None, edges), MAX_OUTPUTS)}
        made = [node for node in found if nodes.number(node) >= call.first_node]
        if not made:
            return
        step = self._loop.step
        if site.in_train_mode and any(graph.step < step - 1 for graph in site.live.copy().values()):
            self._watch_all(step)
        part = id(call.module)
        token = _Token(site, next(self._serials), step, part)
        for node in made:
            node.register_prehook(token)
            node.metadata[_KEY] = token
        if not site.record and self._loop.has_started:
            if len(serials := [*site.live_of(part)]) >= site.limit:
                self._confirm(site, call, old=serials[-LIVE_GRAPHS // 2])

    def _confirm(self, site: _Site, call: ModuleCall, old: int) -> None:
        def is_old(node: nodes.Node) -> bool:
            token = node.metadata.get(_KEY)
            return token is not None and token.site is site and token.serial <= old

        collects = collect_garbage()
        site.limit *= 2  # each look costs a collection
        live = site.live_of(id(call.module))
        holders = dict(holders_of(is_old)) if len(live) >= LIVE_GRAPHS else {}
        if holders or (collects and len(live) >= LIVE_GRAPHS):
            known = self._loop.model_of(call.module)
            site.first = min(live)
            site.record = UnusedGraphs(
                step=min(live.values()),
                last_step=max(live.values()),
                model=known.label if known else naming.class_name(call.module),
                graphs=len(live),
                holders=list(holders),
                place=user_place(),
            )
            self._suspects.append(site)

    def backward_began(self, backward: LiveBackward) -> None:
        if self._is_idle:
            self.free_calls = self._granted
            return
        step = backward.facts.step
        calls, self._unused_calls = self._granted - self.free_calls - self._unused_calls, 0
        if calls > self._usual_calls:
            self._usual_calls = calls
            if calls <= FEW_CALLS:  # the first of them, which nobody watched, may be the odd one
                self._watch_all(step)
        watches_all = step < self._watch_all_until
        self._granted = self.free_calls = 0 if watches_all else self._usual_calls
        self._judge(step)
        self._is_idle = not (watches_all or self._suspects or self._reported)

    def _watch_all(self, step: int) -> None:
        until = step + min(step + FIRST_STEPS, MAX_WATCHED_STEPS)
        self._watch_all_until = max(self._watch_all_until, until)

    def _judge(self, step: int) -> None:
        """The backward that follows the death of some graphs may still use the others."""
        self._retract()
        for site in list(self._suspects):
            is_overdue = site.record is not None and step > site.record.step + PATIENCE_STEPS
            if site.is_dropped or is_overdue or site.is_used:
                self._suspects.remove(site)
                self._report(site)
            site.is_dropped = site.first not in site.live

    def script_ended(self, is_cut_short: bool) -> None:
        """A rollout that is cut short never gets to its backward."""
        self._retract()
        for site in self._suspects:
            if not (is_cut_short and site.in_train_mode and site.first in site.live):
                self._report(site)

    def _report(self, site: _Site) -> None:
        """The parts of one model, called in turn, have one cause."""
        record = site.record
        if record is None or site.is_used:
            return
        spans = [(each.step, each.last_step) for other in self._reported if (each := other.record)]
        if (record.step, record.last_step) not in spans and len(spans) < MAX_SITES:
            self._reported.append(site)
            self._context.emit(record)

    def _retract(self) -> None:
        for site in [site for site in self._reported if site.is_used]:
            self._reported.remove(site)
            if site.record:
                self._context.emit(replace(site.record, is_used=True))
