"""Turns what the graph, the script's variables and a traced step show into one cause."""

import functools
import inspect
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from ....records.autograd import NonFinite, TensorSummary
from ...compat import modules, nodes, saved
from ...compat.nodes import Edge, Node
from ...compat.tensors import view_base
from ...graph.layouts import Site, SiteMap
from ...graph.ops import SINGULAR
from ...script.frames import Frames, place_at, user_place, users
from ...tensors.non_finite import Level, level, looks_like_mask, summarize
from ...tensors.readable import HALF_TYPES, address, floating
from ...training.context import LoopView
from .forward import Blame, blame
from .gradient_watch import Visit
from .op_trace import OpTrace
from .recompute import Operand, Recomputation
from .source import no_graph
from .source.edits import suspects_after
from .source.no_graph import Variables
from .source.slicing import Suspect
from .source.suspects import suspects_of_callable, suspects_of_line
from .weights import initial_weight

MAX_SHOWN_INPUTS = 4


@dataclass
class OriginSearch:
    """Finds the op that first made a NaN or Inf in one graph, while that graph is alive."""

    loop: LoopView
    sites: SiteMap
    frames: Frames
    trace: OpTrace | None
    model_inputs: set[int]  # the storages of the tensors last passed to a model

    @functools.cached_property
    def variables(self) -> Variables:
        return Variables(self.frames)

    def forward(
        self, recomputed: Recomputation, edge: Edge, tensor: Tensor
    ) -> tuple[NonFinite, Blame]:
        found = blame(recomputed, edge, tensor)
        traced = None if found.kind == "leaf" else self.traced(tensor, self._at(found))
        if traced and traced.certainty == "exact":
            return traced, found
        cause = self._describe(found, recomputed)
        if cause.certainty == "unknown" and not traced:
            cause = (
                self._by_source(found, tensor, cause)
                or self._by_line(recomputed, found, cause)
                or cause
            )
        return (traced if traced and cause.certainty == "unknown" else cause), found

    def _by_source(self, found: Blame, root: Tensor, cause: NonFinite) -> NonFinite | None:
        """Where the graph gives an op with no line, or a line with no op."""
        if found.kind == "lost":
            holders = self.variables.being(found.tensor)
            return no_graph.single_line(no_graph.suspects_of(holders), cause)
        if found.kind != "op" or cause.place is not None:
            return None
        suspects = self._in_compiled_code(self.sites.site(found.node)) or no_graph.suspects_of(
            self.variables.being(root)
        )
        ops = (cause.op, "div") if cause.op == "reciprocal" else (cause.op,)
        line = no_graph.single_line([s for s in suspects if s.kind != "op" or s.op in ops], cause)
        return line and replace(cause, certainty="inferred", place=line.place, notes=[])

    def _by_line(
        self, recomputed: Recomputation, found: Blame, cause: NonFinite
    ) -> NonFinite | None:
        """For a tensor with no graph that no variable holds: reads the line that it came in on."""
        site = self.sites.site(found.node)
        if (
            found.kind not in ("constant", "dropped")
            or cause.culprit != "outside"
            or not site.place
        ):
            return None
        in_graph = {
            (self.sites.site(node).place, "div" if op == "reciprocal" else op)
            for node in recomputed.saved
            if (op := nodes.op(node)) in SINGULAR
        }
        found_suspects = suspects_of_line(
            site.place, users(self.frames), self.loop.modules_by_id(site.modules)
        )
        suspects = {s for s in found_suspects if not s.guarded and (s.place, s.op) not in in_graph}
        if self.variables.holds_bad_data():  # it may have come in as an argument
            suspects.add(Suspect("data"))
        return no_graph.verdict(suspects, cause)

    def _in_compiled_code(self, site: Site) -> set[Suspect]:
        names = (frame.f_globals for frame, _ in users(self.frames))
        functions = [f for scope in names for f in list(scope.values()) if type(f) is FunctionType]
        code = _compiled_code(site, self.loop.modules_by_id(site.modules), functions)
        return set() if code is None else set(suspects_of_callable(code))

    def _in_compiled_block(self, site: Site, is_half: bool, block: NonFinite) -> NonFinite:
        """In half precision any product may overflow, so the source cannot tell."""
        if is_half or self.variables.holds_bad_data():
            return block
        suspects = [suspect for suspect in self._in_compiled_code(site) if not suspect.guarded]
        return no_graph.single_line(suspects, replace(block, culprit="op")) or block

    def traced(self, tensor: Tensor, seen: NonFinite) -> NonFinite | None:
        source = self.trace.source(tensor) if self.trace else None
        if source is None:
            return None
        if source.cause is None:
            return None if source.earlier is None else self.constant(source.earlier, seen, True)
        if source.is_blank and source.cause.output is None:
            return replace(source.cause, notes=["its memory was never written to"])
        return source.cause

    def _at(self, found: Blame) -> NonFinite:
        site = self.sites.site(found.node)
        certainty: Any = "exact" if found.exact else "inferred"
        return NonFinite(
            phase="forward",
            certainty=certainty if site.place else "unknown",
            op=nodes.forward_name(found.node),
            module=site.module,
            place=site.place,
            output=summarize(found.tensor),
            inputs=_summaries(found.operands),
            notes=["it ran in compiled code, which has no lines"] * bool(site.compiled),
        )

    def _describe(self, found: Blame, recomputed: Recomputation) -> NonFinite:
        cause = self._at(found)
        unknown = replace(cause, certainty="unknown")
        if found.kind == "leaf":
            return self.leaf(found.node.variable, unknown)
        if found.kind == "constant":
            cause = self.constant(found.tensor, unknown)
            is_mask = cause.certainty == "unknown" and looks_like_mask(found.tensor)
            return (
                replace(self._at(found.turned_by), certainty="unknown")
                if is_mask and found.turned_by
                else cause
            )
        if found.kind == "block":
            return self._block(found, recomputed, unknown)
        if found.kind == "lost":
            return unknown
        for doubt in found.doubts:
            holders = self.variables.explaining(found.tensor, nodes.output_like((doubt, 0))[0])
            holders = [h for h in holders if found.kind != "mask" or level(h.tensor) == Level.NAN]
            if found.kind == "op":
                holders = [h for h in holders if h.tensor.numel() > 1 or found.tensor.numel() == 1]
            if holders:
                met = replace(self._at(Blame("dropped", doubt, found.tensor)), certainty="unknown")
                return no_graph.explain(holders, replace(met, culprit="outside"), False)
        if found.kind == "dropped":
            return replace(unknown, culprit="outside")
        counted = recomputed.saved.get(found.node, {}).get("total_weight")
        if isinstance(counted, Tensor) and not counted.any():
            cause = replace(cause, inputs=[], notes=["every label is ignored, so the mean is 0/0"])
        if found.turned_by is not None:
            later = self._at(found.turned_by)
            where = f" on line {later.place.line}" if later.place else ""
            cause = replace(cause, notes=[*cause.notes, f"{later.op}{where} then made it NaN"])
        return replace(cause, culprit="mask") if found.kind == "mask" else cause

    def _block(self, found: Blame, recomputed: Recomputation, unknown: NonFinite) -> NonFinite:
        node = found.node
        held = [*(item for _, item in saved.flattened(recomputed.saved.get(node, {})))]
        for item in held:
            tensor = floating(item)
            if tensor is None or item.requires_grad or not level(tensor) or looks_like_mask(tensor):
                continue
            if self._is_model_input(tensor) or self.variables.being(tensor, in_graph=False):
                return self.constant(item, unknown)
        block = replace(unknown, culprit="block")
        if nodes.is_compiled(node):
            block = replace(block, op="a compiled region", notes=[])
            typed = [*nodes.outputs(node), *(item for item in held if isinstance(item, Tensor))]
            is_half, site = any(item.dtype in HALF_TYPES for item in typed), self.sites.site(node)
            return self._in_compiled_block(site, is_half, block) if _all_seen(found) else block
        if nodes.is_reentrant_checkpoint(node):
            return replace(block, op="a checkpointed block")
        if nodes.is_custom(node) and _all_seen(found):
            suspects = suspects_of_callable(nodes.custom_function(node).forward)
            return no_graph.single_line(suspects, unknown) or block
        return block

    def _is_model_input(self, tensor: Tensor) -> bool:
        return address(tensor) in self.model_inputs

    def constant(self, tensor: Tensor, seen: NonFinite, from_before: bool = False) -> NonFinite:
        """`from_before`: a traced step has shown that none of its ops made it."""
        if from_before and (base := view_base(tensor)) is not None:
            tensor = base
        values = floating(tensor)
        if values is None:
            return seen
        for root in self.loop.called_models:
            for weight in nn.Module.parameters(root):
                own = floating(weight)
                if own is not None and address(own) == address(values):
                    return self.leaf(weight, seen)
        if seen.place and (wide := self.variables.overflowing_as(values)):
            inputs = [summary for summary in [summarize(wide.tensor, wide.name)] if summary]
            return replace(seen, certainty="inferred", op="to_copy", inputs=inputs)
        seen = replace(
            seen,
            culprit="outside",
            certainty="unknown",
            output=summarize(values, "tensor"),
            inputs=[],
        )
        cause = no_graph.explain(self.variables.holding(values), seen, self._is_model_input(values))
        if from_before and cause.certainty == "unknown":
            note = "it was there before this step began: in the data, or left by an earlier step"
            return replace(cause, phase="input", notes=[note])
        return cause

    def leaf(self, tensor: Tensor, seen: NonFinite) -> NonFinite:
        known = self.loop.find(tensor)
        if known is None and not isinstance(tensor, nn.Parameter):
            source = self.trace.source(tensor) if self.trace else None
            if source and source.cause:
                return source.cause
            data = NonFinite(phase="input", certainty="inferred", culprit="data")
            return replace(data, output=summarize(tensor, "an input that requires grad"))
        param = self.loop.identify(tensor)
        updated = any(track.steps for track in param.tracks) if param.tracks else self.loop.step
        if not updated:
            return initial_weight(param, tensor)
        source = self.trace.source(tensor) if self.trace else None
        if source and source.cause:
            return replace(source.cause, phase="optimizer", weight=param.id)
        if not tensor.requires_grad:  # frozen, and not needed until now
            return replace(initial_weight(param, tensor), certainty="inferred")
        unknown = NonFinite(
            phase="optimizer",
            certainty="unknown",
            culprit="weight",
            weight=param.id,
            output=summarize(tensor, "weight"),
        )
        edits = suspects_after(user_place())
        return no_graph.single_line(edits, replace(unknown, culprit="op")) or unknown

    def bad_input_of(self, node: Node) -> NonFinite | None:
        """The cause of a NaN or Inf that the node's op was given in the forward pass."""
        recomputed = Recomputation([node])
        for operand in () if nodes.is_opaque(node) else recomputed.operands(node):
            if operand.level and operand.edge and operand.value:
                return self.forward(recomputed, operand.edge, operand.value.tensor)[0]
        return None

    def backward(self, kind: str, visit: Visit, earlier: NonFinite | None) -> NonFinite:
        """For a node of that class which spoilt a gradient. `earlier` is from `bad_input_of`."""
        site = self.sites.site_at(visit.position, visit.stamp)
        is_block = kind in (nodes.COMPILED, nodes.REENTRANT_CHECKPOINT)
        incoming, outgoing = visit.gradients[: visit.incoming], visit.gradients[visit.incoming :]
        cause = NonFinite(
            phase="backward",
            certainty="exact" if site.place and not is_block else "unknown",
            culprit="block" if is_block else "op",
            op="a compiled region" if kind == nodes.COMPILED else kind,
            module=site.module,
            place=site.place,
            output=summarize(outgoing[visit.bad_edges[0]], "gradient") if outgoing else None,
        )
        if kind == nodes.COMPILED:
            return self._in_compiled_block(site, visit.is_half, cause)
        names = {"result": "forward result"}
        given = [s for n, t in visit.inputs.items() if (s := summarize(t, names.get(n, n)))]
        arrived = [s for g in incoming if (s := summarize(g, "incoming gradient"))][:1]
        cause = replace(cause, inputs=[*given[:MAX_SHOWN_INPUTS], *arrived])
        if earlier is None:
            return cause
        note = f"the loss left it out, but its zero gradient met it in {cause.op}"
        if (
            earlier.phase == "forward"
            and earlier.culprit == "op"
            and earlier.certainty != "unknown"
        ):
            if earlier.place != cause.place:
                return replace(earlier, notes=[note])
        elif earlier.culprit == "weight":
            return earlier
        source = {"data": "the data", "mask": "a -inf mask"}.get(earlier.culprit, earlier.op)
        return replace(
            cause, notes=[f"its input was not finite in the forward pass, by way of {source}"]
        )


def _compiled_code(site: Site, called: list[nn.Module], functions: list[Any]) -> Any:
    """The module, or the one of these functions, that was compiled to make a node."""
    if site.compiled is None:  # a library's module, such as Sequential
        return next(filter(modules.is_compiled, reversed(called)), None)
    candidates = [(m, type(m).forward) for outer in called[::-1] for m in outer.modules()]
    for callee, function in (*candidates, *((f, f) for f in functions)):
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code and place_at(code.co_filename, code.co_firstlineno) == site.compiled:
            return callee
    return None


def _all_seen(found: Blame) -> bool:
    return all(operand.value for operand in found.operands)


def _summaries(operands: list[Operand]) -> list[TensorSummary]:
    """Guessed values are not shown as if they had been seen."""
    known = [o for o in operands if o.value is not None and not o.value.guesses]
    found = (summarize(o.value.tensor, o.name) for o in known[:MAX_SHOWN_INPUTS] if o.value)
    return [summary for summary in found if summary is not None]
