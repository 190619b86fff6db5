"""Explains a bad tensor that has no graph, by reading the code that computed it.

The code is followed back from the variable. A branch ends at a variable that still holds a
finite value, and what is left are the suspects. Nothing is executed.
"""

import ast
import builtins
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .....records.base import Place
from ....graph.ops import names
from ....script import syntax
from ....script.frames import is_user_file, place_at
from ....script.numpy_values import numpy_classes
from ....script.variables import MISSING, attribute
from . import hazards
from .known_values import has_no_zero, is_finite

MAX_CALL_DEPTH = 4
MAX_VISITS = 5_000
_LIBRARIES = ("torch", "numpy", "np", "F", "math", "random", "nn")
_READERS = frozenset({"load", "loadtxt", "genfromtxt", "fromfile", "read_csv", "next", "iter"})
_ALWAYS_FINITE = names("""
    len range int bool long size dim numel shape dtype device argmax argmin isnan isfinite
    nan_to_num zeros_like ones_like rand_like randn_like randint randperm arange
""")
# They fail on inputs that the source does not show, such as a batch of ignored labels.
_FAIL_INSIDE = names("""
    cross_entropy nll_loss ctc_loss svd eigh MultiheadAttention CrossEntropyLoss NLLLoss CTCLoss
""")


@dataclass(frozen=True)
class Suspect:
    """ "argument" was passed to a live frame, whose caller may know more."""

    kind: Literal["op", "data", "argument", "unknown"]
    place: Place | None = None
    op: str | None = None
    guarded: bool = False
    each_step: bool = False  # in the training loop, not in what prepared the data


@dataclass(frozen=True)
class Trail:
    suspects: frozenset[Suspect] = frozenset()
    certain: bool = False  # it passes through a variable that was seen to be bad


@dataclass(eq=False)
class Scope:
    file: str
    node: syntax.ScopeNode
    globals: Mapping[str, Any]
    values: Mapping[str, Any] = field(default_factory=dict)
    now: int | None = None  # the line that a live frame is at
    each_step: bool = False
    arguments: dict[str, Trail] = field(default_factory=dict)
    depth: int = 0


@dataclass
class Invocation:
    arguments: list[Trail] = field(default_factory=list)
    keywords: dict[str, Trail] = field(default_factory=dict)
    each_step: bool = False
    depth: int = 0
    part: int | None = None  # the item that is wanted of the tuple that it returns


def _one(kind: Any) -> Trail:
    return Trail(frozenset({Suspect(kind)}))


def _merge(trails: Iterable[Trail]) -> Trail:
    every = list(trails)
    certain = [trail for trail in every if trail.certain]
    return Trail(frozenset().union(*(t.suspects for t in certain or every)), bool(certain))


class Slicer:
    """`strict` is for code of which no graph has vouched for any part."""

    def __init__(self, strict: bool = False) -> None:
        self._strict = strict
        self._open: set[tuple[int, int]] = set()
        self._visits = 0

    def variable(self, scope: Scope, name: str, line: int) -> Trail:
        writes = syntax.writes(scope.node, name)
        finite = is_finite(self._current(scope, name, line))
        if finite:
            return Trail()
        trails = []
        for write in reversed([w for w in writes if w.line < line]):
            trails.append(self._write(scope, write))
            if write.replaces and line in write.block:
                break
        else:
            trails.append(self._from_outside(scope, name, bool(writes)))
        for loop in syntax.loops_at(scope.node, line):
            settled = any(w.replaces and w.line < line and w.line in loop for w in writes)
            carried = [w for w in writes if w.line >= line and w.line in loop and not settled]
            trails += [self._write(scope, write) for write in carried]
        trail = _merge(trails)
        return Trail(trail.suspects, trail.certain or finite is False)

    def _current(self, scope: Scope, name: str, line: int) -> Any:
        """The value that the name had at that line, if it still has it."""
        writes = syntax.writes(scope.node, name)
        if scope.now is None:
            unchanged = not writes
        else:
            unchanged = line <= scope.now and not any(line <= w.line < scope.now for w in writes)
        return self._lookup(scope, name) if unchanged else MISSING

    def _lookup(self, scope: Scope, name: str) -> Any:
        first, *rest = name.split(".")
        if first in scope.values:
            value = scope.values[first]
        elif first in _parameters(scope.node) or syntax.writes(scope.node, first):
            return MISSING
        else:
            value = scope.globals.get(first, vars(builtins).get(first, MISSING))
        for part in rest:
            value = attribute(value, part)
        return value

    def _from_outside(self, scope: Scope, name: str, written: bool) -> Trail:
        first = name.split(".")[0]
        if first in scope.arguments and first == name:
            return scope.arguments[first]
        if first != name:
            return _one("unknown")
        if name in _parameters(scope.node):
            return _one("argument") if scope.now is not None else Trail()
        tree = syntax.parse(scope.file)
        if written or tree is None:
            return Trail()
        if scope.node is tree or not syntax.writes(tree, name):
            return _one("unknown")
        end = syntax.lines_of(tree.body[-1]).stop
        return self.variable(Scope(scope.file, tree, scope.globals, scope.globals, end), name, end)

    def _write(self, scope: Scope, write: syntax.Write) -> Trail:
        key = (id(scope), id(write.statement))
        if key in self._open:
            return Trail()
        self._open.add(key)
        try:
            trail = self.expression(scope, write.value, write.statement.lineno, write.position)
        finally:
            self._open.discard(key)
        if isinstance(write.statement, ast.For) and Suspect("unknown") in trail.suspects:
            return _one("data")  # it came out of a loader
        return trail

    def expression(self, scope: Scope, node: ast.AST, line: int, part: int | None = None) -> Trail:
        self._visits += 1
        if self._visits > MAX_VISITS:
            return _one("unknown")
        if not isinstance(node, ast.expr):
            return self._children(scope, node, line)
        place = place_at(scope.file, getattr(node, "lineno", line))
        if not isinstance(node, ast.IfExp) and (kind := hazards.literal(node)):
            return Trail(frozenset({Suspect("unknown" if kind == "mask" else "data", place)}))
        if isinstance(node, ast.Compare) or getattr(node, "attr", None) in _ALWAYS_FINITE:
            return Trail()
        if isinstance(node, ast.Tuple) and part is not None and part < len(node.elts):
            return self.expression(scope, node.elts[part], line)
        if isinstance(node, ast.Subscript):
            return self.expression(scope, node.value, line)
        if isinstance(node, ast.ListComp | ast.GeneratorExp):
            return self._comprehension(scope, node, line)
        if (name := syntax.dotted(node)) and not self._is_tensor_property(node):
            return Trail() if name.split(".")[0] in _LIBRARIES else self.variable(scope, name, line)
        if isinstance(node, ast.Call):
            trail = self._call(scope, node, line, part)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            factors = (side for side in (node.left, node.right) if not hazards.literal(side))
            trail = _merge(self.expression(scope, factor, line) for factor in factors)
        else:
            trail = self._children(scope, node, line)
        hazard = hazards.hazard(node)
        if trail.certain or hazard is None or self._is_safe(scope, hazard, line):
            return trail
        by_numpy = isinstance(node, ast.Call) and ast.unparse(node.func).startswith(
            ("np.", "numpy.")
        )
        guarded = hazards.is_guarded(hazard)
        guarded |= not self._strict and hazards.fails_only_in_backward(hazard)
        suspect = Suspect("op", place, hazard.op, guarded, _each_step(scope, line) and not by_numpy)
        return Trail(trail.suspects | {suspect})

    def _is_tensor_property(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Attribute) and node.attr in (
            "T",
            "mT",
            "data",
            "real",
            "values",
        )

    def _children(self, scope: Scope, node: ast.AST, line: int) -> Trail:
        return _merge(self.expression(scope, child, line) for child in ast.iter_child_nodes(node))

    def _comprehension(
        self, scope: Scope, node: ast.ListComp | ast.GeneratorExp, line: int
    ) -> Trail:
        before = dict(scope.arguments)
        for generator in node.generators:
            source = self.expression(scope, generator.iter, line)
            targets = (n.id for n in ast.walk(generator.target) if isinstance(n, ast.Name))
            scope.arguments.update(dict.fromkeys(targets, source))
        trail = self.expression(scope, node.elt, line)
        scope.arguments = before
        return trail

    def _is_safe(self, scope: Scope, hazard: hazards.Hazard, line: int) -> bool:
        operand = hazard.operand
        if hazard.op not in ("div", "pow") or operand is None:
            return False
        if isinstance(operand, ast.Constant):
            return bool(operand.value)
        if isinstance(operand, ast.Call):
            counted = syntax.call_name(operand) in _ALWAYS_FINITE
            return counted or ast.unparse(operand.func).startswith("math.")
        name = syntax.dotted(operand)
        value = self._current(scope, name, line) if name else MISSING
        return has_no_zero(value) and (hazard.op == "div" or isinstance(value, int | float))

    def _call(self, scope: Scope, call: ast.Call, line: int, part: int | None) -> Trail:
        name, path = syntax.call_name(call), syntax.dotted(call.func)
        if name in _ALWAYS_FINITE:
            return Trail()
        if name in _READERS:
            return _one("data")
        arguments = [self.expression(scope, argument, line) for argument in call.args]
        keywords = {k.arg or "": self.expression(scope, k.value, line) for k in call.keywords}
        passed = _merge([*arguments, *keywords.values()])
        if name.startswith(("empty", "new_empty")) or (self._strict and name in _FAIL_INSIDE):
            return _one("unknown")
        if path and (path.split(".")[0] in _LIBRARIES or path in vars(builtins)):
            return passed
        callee = self._lookup(scope, path) if path else MISSING
        owner = self._lookup(scope, path.rpartition(".")[0]) if path and "." in path else MISSING
        if issubclass(type(callee), nn.Module) or inspect.isfunction(callee):
            if passed.certain:
                return passed
            how = Invocation(arguments, keywords, _each_step(scope, line), scope.depth + 1, part)
            return self.invocation(callee, owner, how)
        is_method = any(hasattr(kind, name) for kind in (Tensor, list, *numpy_classes("ndarray")))
        if isinstance(call.func, ast.Attribute) and is_method:
            return _merge([passed, self.expression(scope, call.func.value, line)])
        return passed if passed.certain else Trail(passed.suspects | {Suspect("unknown")})

    def invocation(self, callee: Any, owner: Any, how: Invocation) -> Trail:
        if not issubclass(type(callee), nn.Module):
            return self._function(callee, owner, how)
        held = [*nn.Module.parameters(callee), *nn.Module.buffers(callee)]
        if not all(is_finite(tensor) and tensor.dtype is not torch.float16 for tensor in held):
            return _one("unknown")
        if self._strict and type(callee).__name__ in _FAIL_INSIDE:
            return _one("unknown")
        if not type(callee).__module__.startswith("torch."):
            return self._function(type(callee).forward, callee, how)
        inner = Invocation(each_step=how.each_step, depth=how.depth)
        parts = (self.invocation(child, MISSING, inner) for child in nn.Module.children(callee))
        return _merge([*how.arguments, *how.keywords.values(), *parts])

    def _function(self, function: Any, owner: Any, how: Invocation) -> Trail:
        function = inspect.unwrap(function)
        code = getattr(function, "__code__", None)
        if code is None or how.depth > MAX_CALL_DEPTH or not is_user_file(code.co_filename):
            return _one("unknown")
        node = syntax.scope_at(code.co_filename, code.co_firstlineno)
        if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
            return _one("unknown")
        parameters = _parameters(node)
        values = {parameters.pop(0): owner} if parameters[:1] == ["self"] else {}
        scope = Scope(code.co_filename, node, function.__globals__, values, None, how.each_step)
        scope.arguments = {**dict(zip(parameters, how.arguments, strict=False)), **how.keywords}
        scope.depth = how.depth
        returns = [s for s, _ in syntax.statements(node) if isinstance(s, ast.Return)]
        trails = [self.expression(scope, r.value, r.lineno, how.part) for r in returns if r.value]
        return _merge(trails) if trails else _one("unknown")


def _each_step(scope: Scope, line: int) -> bool:
    return scope.each_step or any(scope.now in loop for loop in syntax.loops_at(scope.node, line))


def _parameters(node: syntax.ScopeNode) -> list[str]:
    if isinstance(node, ast.Module):
        return []
    return [a.arg for a in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)]
