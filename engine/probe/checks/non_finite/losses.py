"""Looks for the cause of a bad loss, and again whenever a checkpoint reveals more of its graph."""

from collections.abc import Callable, Sequence
from typing import Any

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
from .recompute import Recomputation
from .search import OriginSearch

StartSearch = Callable[[Sequence[Node], Layout | None], OriginSearch]


class LossSearch:
    def __init__(self, start_search: StartSearch, fail: Callable[[Exception], None]):
        self.cause: NonFinite | None = None
        self.blame: Blame | None = None
        self._start_search, self._fail = start_search, fail
        self._undo: list[Callable[[], None]] = []

    def search(self, roots: Sequence[Any], graph: Sequence[Node], layout: Layout | None) -> None:
        try:
            self._search(roots, graph, layout)
        except Exception as error:
            self._fail(error)

    def _search(self, roots: Sequence[Any], graph: Sequence[Node], layout: Layout | None) -> None:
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

    def close(self) -> None:
        """Lets go of the graph."""
        while self._undo:
            self._undo.pop()()
        self.blame = None
