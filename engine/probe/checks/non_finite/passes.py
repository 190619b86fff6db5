"""Looks into one backward pass: its loss, and its gradients as they flow."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from ....records.autograd import NonFinite
from ...compat.nodes import Node
from ...graph.layouts import Layout
from ...training.events import LiveBackward, NestedBackward, StepFacts
from .candidates import Candidates, every_candidate, likely_candidates
from .gradient_watch import GradientWatch, Visit
from .losses import LossSearch
from .recompute import Recomputation
from .reporter import Reporter
from .samples import Batch

# A healthy pass may make and drop a bad value at every step, as `sqrt(relu(x))` does. So one op is
# looked into only this many times.
MAX_LOOKS = 4
MAX_OPS_LOOKED_INTO = 200
MAX_FOLLOWED = 64  # of one pass's bad gradients


class Experience:
    """What earlier passes have taught."""

    def __init__(self) -> None:
        self._candidates: weakref.WeakKeyDictionary[Layout, Candidates]
        self._candidates = weakref.WeakKeyDictionary()
        self._looks: Counter[Hashable] = Counter()

    def candidates(self, running: LiveBackward | NestedBackward) -> Candidates:
        layout = running.layout.original or running.layout
        if (known := self._candidates.get(layout)) is None:
            known = self._candidates[layout] = likely_candidates(running.graph.nodes, layout)
        return known

    def may_look(self, op: Hashable) -> bool:
        if op not in self._looks and len(self._looks) >= MAX_OPS_LOOKED_INTO:
            return False
        self._looks[op] += 1
        return self._looks[op] <= MAX_LOOKS

    def inputs_of(self, node: Node) -> dict[str, Any]:
        """Those that can be recomputed as well as those that it saved. Guesses are left out."""
        operands = (
            Recomputation([node]).operands(node) if self.may_look(type(node).__name__) else []
        )
        return {o.name: o.value.tensor for o in operands if o.value and not o.value.guesses}


class PassWatch:
    def __init__(self, reporter: Reporter, experience: Experience, thread: int) -> None:
        self._start_search = functools.partial(reporter.start_search, thread=thread)
        self.loss = LossSearch(self._start_search, reporter.failed)
        self.has_bad_root = False  # one that is more than a number
        self.is_fallout = False
        self.batch: Batch | None = None  # only of a pass that has gone bad
        # Those of optimizers inside the pass, each with what is still to judge it.
        self.steps: list[tuple[Callable[[StepFacts], None], StepFacts]] = []
        self._reporter, self._experience = reporter, experience
        self._watches: list[GradientWatch] = []  # the outer pass's comes first
        self._bad_inputs: dict[tuple[GradientWatch, int], NonFinite] = {}  # with their causes

    def watch(self, running: LiveBackward | NestedBackward, closely: bool) -> None:
        graph, layout, reporter = running.graph.nodes, running.layout, self._reporter
        candidates = every_candidate(layout) if closely else self._experience.candidates(running)
        if candidates.hooked:
            inputs_of = self._experience.inputs_of
            self._watches.append(
                GradientWatch(
                    reporter.context, graph, layout, candidates, inputs_of, reporter.failed
                )
            )
            self._watches[-1].read_saved()

    def explain_bad_inputs(self, running: LiveBackward | NestedBackward) -> None:
        """A value that the loss has left out may yet spoil a gradient. By the time that shows, the
        tensors that tell where it came from have gone."""
        graph, watch = running.graph.nodes, self._watches[-1] if self._watches else None
        if watch is None or not watch.exposed or watch.layout is not running.layout:
            return
        search = self._start_search(graph, running.layout)
        for position in watch.exposed:
            node = graph[position]
            if self._experience.may_look((type(node).__name__, search.sites.site(node).place)):
                try:
                    if cause := search.bad_input_of(node):
                        self._bad_inputs[watch, position] = cause
                except Exception as error:
                    self._reporter.failed(error)

    def judge_steps(self) -> None:
        for judge, step in self.steps:
            judge(step)

    def with_rows(self, cause: NonFinite) -> NonFinite:
        return self.batch.blamed(cause) if self.batch else cause

    def stop_watching(self) -> None:
        for watch in self._watches:
            watch.close()

    def close(self) -> None:
        """Lets go of the graph."""
        self.stop_watching()
        self.loss.close()

    def gradient_cause(self) -> NonFinite | None:
        """Inner passes come first: the outer one sees only that a whole block went bad."""
        watches = (*self._watches[1:], *self._watches[:1])
        spoilers = [(w, visit) for w in watches for visit in w.spoilers()[:MAX_FOLLOWED]]
        for watch, visit in spoilers:
            if watch.reaches_leaf(visit, surely=True):
                return self._explain(watch, visit)
        causes = [self._explain(w, visit) for w, visit in spoilers if w.reaches_leaf(visit, False)]
        if len({(cause.op, cause.place) for cause in causes}) != 1:
            return None
        return (
            replace(causes[0], certainty="inferred")
            if causes[0].certainty == "exact"
            else causes[0]
        )

    def spoilers(self) -> list[Visit]:
        """The nodes whose bad gradient has surely reached a leaf."""
        found = ((w, visit) for w in self._watches for visit in w.spoilers()[:MAX_FOLLOWED])
        return [visit for watch, visit in found if watch.reaches_leaf(visit, surely=True)]

    def interrupted_cause(self) -> NonFinite | None:
        """For a pass that anomaly detection has stopped at its first NaN."""
        found = ((w, visit) for w in reversed(self._watches) for visit in w.spoilers()[-1:])
        return next((self._explain(watch, visit) for watch, visit in found), None)

    def _explain(self, watch: GradientWatch, visit: Visit) -> NonFinite:
        search = self._reporter.start_search((), watch.layout)
        earlier = self._bad_inputs.get((watch, visit.position))
        return search.backward(watch.layout.classes[visit.position], visit, earlier)
