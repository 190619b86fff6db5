"""Finds the line that wrote a NaN or Inf into a buffer, in a forward pass whose loss is finite."""

import ast
import inspect
from dataclasses import replace

from torch.nn import Module

from ....records.autograd import NonFinite
from ....records.base import Place
from ...compat import modules, nodes
from ...script import syntax
from ...script.frames import is_user_file, place_at
from ...training.events import LiveBackward
from .reporter import Reporter


def buffer_cause(
    reporter: Reporter, backward: LiveBackward, owner: Module | None, name: str, seen: NonFinite
) -> NonFinite:
    """`seen` is the answer if nothing more can be told."""
    tensor = None if owner is None else modules.buffers(owner).get(name)
    if owner is None or tensor is None:
        return seen
    graph = backward.graph.nodes
    search = reporter.start_search(graph, backward.layout, thread=backward.thread)
    if (traced := search.traced(tensor, seen)) and traced.certainty == "exact":
        return traced
    inferred = replace(seen, certainty="inferred", culprit="op")
    if modules.is_a(owner, "norm"):
        for node in graph:
            site = search.sites.site(node)
            if site.place and site.modules[-1:] == (id(owner),) and "norm" in nodes.op(node):
                here = replace(inferred, op=nodes.op(node), place=site.place, module=site.module)
                return search.bad_input_of(node) or here
    places = _writes(owner, name)
    if len(places) != 1:
        return seen
    note = f"read from the source: no other line of its module writes {name}"
    return replace(inferred, op=f"the update of {name}", place=places.pop(), notes=[note])


def _writes(owner: Module, name: str) -> set[Place]:
    """The lines in the user's methods of the module, but for those that only set it up."""
    found = set()
    for kind in type(owner).__mro__:
        for title, method in vars(kind).items():
            code = inspect.unwrap(method).__code__ if inspect.isfunction(method) else None
            if code is None or not is_user_file(code.co_filename):
                continue
            scope = syntax.scope_at(code.co_filename, code.co_firstlineno)
            if isinstance(scope, ast.FunctionDef) and not ("init" in title or "reset" in title):
                writes = syntax.writes(scope, f"self.{name}")
                found |= {place_at(code.co_filename, w.statement.lineno) for w in writes}
    return found
