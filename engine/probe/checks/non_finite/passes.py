"""Looks into one backward pass: its loss beforehand, and its gradients as they flow."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from ....records.autograd import NonFinite
from ...compat import nodes, saved
from ...compat.compiler import never_compiled, transparent
from ...compat.modes import unobserved
from ...compat.nodes import Node
from ...compat.patches import hide_our_frames, uncounted
from ...graph.layouts import Layout
from ...tensors.non_finite import level
from ...tensors.readable import floating
from .forward import Blame
from .gradient_watch import DeferredWatch, Gradients, GradientWatch
from .recompute import Recomputation
from .search import OriginSearch

# A healthy pass may make and drop a bad gradient at every step, as `sqrt(relu(x))` does.
MAX_DESCRIBED_HITS = 4

StartSearch = Callable[[Sequence[Node], Layout | None], OriginSearch]


class PassWatch:
    def __init__(
        self, start_search: StartSearch, hits: Counter[str], fail: Callable[[Exception], None]
    ):
        self.cause: NonFinite | None = None  # of a bad loss
        self.blame: Blame | None = None
        self.tensors: Sequence[Tensor] = ()  # those that it gave gradients to
        self._start_search, self._hits, self._fail = start_search, hits, fail
        self._watches: list[GradientWatch] = []
        self._deferred: list[tuple[DeferredWatch, Layout]] = []
        self._undo: list[Callable[[], None]] = []

    def blame_loss(
        self, roots: Sequence[Any], graph: Sequence[Node], layout: Layout | None
    ) -> None:
        try:
            self._blame_loss(roots, graph, layout)
        except Exception as error:
            self._fail(error)

    def _blame_loss(
        self, roots: Sequence[Any], graph: Sequence[Node], layout: Layout | None
    ) -> None:
        root = next((root for root in roots if level(root)), None)
        tensor = floating(root)
        if root is None or tensor is None:
            return
        search = self._start_search(graph, layout)
        edge = nodes.edge_of(root)
        if edge is None:
            self.cause = search.leaf(root, NonFinite(phase="forward", certainty="unknown"))
            return
        values = Recomputation([edge[0]], search.variables.in_graph())
        self.cause, self.blame = search.forward(values, edge, tensor)
        if self.cause.certainty == "unknown":
            for frame in values.checkpoints:
                self._after_recomputing(frame, lambda: self._retry(search, values, edge, tensor))

    def _retry(
        self, search: OriginSearch, values: Recomputation, edge: nodes.Edge, tensor: Tensor
    ) -> None:
        if self.cause is not None and self.cause.certainty == "unknown":
            values.reveal()
            cause, found = search.forward(values, edge, tensor)
            if cause.certainty != "unknown":
                self.cause, self.blame = cause, found

    def _after_recomputing(self, frame: Any, action: Callable[[], None]) -> None:
        """A checkpoint hides its block's values until the pass itself recomputes them."""

        @never_compiled
        def look() -> None:
            try:
                unobserved(action)()
            except Exception as error:
                self._fail(error)

        def wrap(recompute: Callable[..., Any]) -> Callable[..., Any]:
            @transparent
            @uncounted
            def recompute_and_look(*args: Any) -> Any:
                try:
                    return recompute(*args)
                except BaseException as error:
                    hide_our_frames(error)
                    raise
                finally:  # it usually ends by raising, once it has all that backward needs
                    look()

            return recompute_and_look

        self._undo.append(saved.wrap_recomputation(frame, wrap))

    @property
    def awaits_nested_pass(self) -> bool:
        if self.cause is None or self.cause.certainty != "unknown" or self.blame is None:
            return False
        return nodes.is_reentrant_checkpoint(self.blame.node)

    def blames(self, node: Node) -> bool:
        return self.blame is not None and self.blame.node is node

    def watch(
        self, graph: Sequence[Node], layout: Layout, positions: list[int], on_host: bool
    ) -> None:
        """Hooks the nodes at those positions."""
        if not positions:
            return
        if not on_host:
            self._deferred.append(
                (DeferredWatch({graph[i]: i for i in positions}, self._fail), layout)
            )
            return

        def explain(node: Node, incoming: Gradients, outgoing: Tensor) -> NonFinite:
            self._hits[type(node).__name__] += 1
            deep = self._hits[type(node).__name__] <= MAX_DESCRIBED_HITS
            return self._start_search(graph, layout).backward(node, incoming, outgoing, deep)

        self._watches.append(GradientWatch([graph[i] for i in positions], explain, self._fail))

    def close(self) -> None:
        """Lets go of the graph."""
        for watch in self._watches:
            watch.close()
        for deferred, _ in self._deferred:
            deferred.close()
        while self._undo:
            self._undo.pop()()
        self.blame = None

    def gradient_cause(self) -> NonFinite | None:
        """Inner passes come first: the outer one sees only that a whole block went bad."""
        found = [watch.origin for watch in (*self._watches[1:], *self._watches[:1]) if watch.origin]
        if found:
            return found[0]
        suspects = {
            (layout.classes[position], self._start_search((), layout).sites.site_at(position))
            for watch, layout in self._deferred[1:] + self._deferred[:1]
            for position in watch.spoilers()
        }
        suspects = {s for s in suspects if not s[0].startswith(("Checkpoint", "Compiled"))}
        if len({(op, site.place) for op, site in suspects}) != 1:
            return None
        op, site = suspects.pop()
        cause = NonFinite(phase="backward", certainty="inferred", op=op, module=site.module)
        return (
            replace(cause, place=site.place) if site.place else replace(cause, certainty="unknown")
        )

    def interrupted_cause(self) -> NonFinite | None:
        """For a pass that anomaly detection has stopped at its first NaN."""
        return next((watch.latest for watch in reversed(self._watches) if watch.latest), None)
