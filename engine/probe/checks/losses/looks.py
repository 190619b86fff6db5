"""Decides when a check of the loss looks: at a call site's first steps, and rarely after that."""

from collections.abc import Hashable

from ....bounded import BoundedDict
from ...compat.features import Feature
from ...training.context import Context, LoopView
from ...training.events import LiveBackward

NEEDS = (Feature.SAVED_TENSORS, Feature.NODE_ORDER, Feature.ORIGINS)
MAX_SITES = 256
MAX_MICROBATCHES = 8  # that count as sites of their own; a GAN's backwards may share a line
MIN_REST_STEPS = 16  # the default rest is half of the steps so far, and at first far too short
QUIET_STEPS = 8  # an event that comes more often than this is part of the step, as a teacher is


class Looks:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._counts: BoundedDict[Hashable, int] = BoundedDict(MAX_SITES)
        self._seen: set[Hashable] = set()  # since the check woke
        self._rests_at: int | None = None
        self._events: dict[Hashable, int] = {}  # the step of the latest of each kind

    def is_due(self, site: Hashable, first: int) -> bool:
        """For the `first` calls from a site, and then once each time that the check wakes."""
        count = self._counts.get(site, 0) + 1
        if count > first and site in self._seen or len(self._seen) >= MAX_SITES:
            return False
        self._counts[site] = count
        self._seen.add(site)
        if count < first:
            self.stay()
        return True

    def is_graph_due(self, backward: LiveBackward, first: int) -> bool:
        facts = backward.facts
        return self.is_due((facts.place, min(facts.microbatch, MAX_MICROBATCHES)), first)

    def stay(self) -> None:
        """Keeps the check awake for the whole of the next step."""
        self._rests_at = self._context.loop.step + 2
        self._context.wake()

    def wake_for(self, kind: Hashable) -> bool:
        """For the start of an evaluation, which has call sites of its own. True if it is news."""
        step, last = self._context.loop.step, self._events.get(kind)
        self._events[kind] = step
        is_news = last is None or step - last >= QUIET_STEPS or step < QUIET_STEPS
        if is_news:
            self._context.wake()
        return is_news

    def backward_ended(self) -> None:
        """A step is known to be over only when the next has begun, so the rest starts then."""
        step = self._context.loop.step
        if self._rests_at is None:
            self._rests_at = step + 1
        if step >= self._rests_at:
            self._rests_at = None
            self._seen.clear()
            self._context.rest(MIN_REST_STEPS if step < 2 * MIN_REST_STEPS else None)


def step_of(loop: LoopView, has_graph: bool) -> int:
    """For a call of a loss. A step is counted only from its first backward, which comes later."""
    return loop.step + (has_graph and loop.step_looks_complete)


def list_as_hidden(context: Context) -> None:
    context.unchecked(
        "hidden losses",
        "the rules on the loss and its labels: what compiled code, a checkpoint or a fused loss "
        "keeps out of the graph",
    )
