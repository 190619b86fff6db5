"""A rule as the lines that one would write, and every way to get one of those lines wrong.

Nothing here knows an optimizer. A line is an arithmetic expression, and a slip is one small edit of
its syntax tree: a term left out or applied twice, a wrong operator, a misplaced bracket, a variable
taken for one that resembles it, a result that is not stored or is overwritten in place.
"""

import ast
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import arrays
from .rounding import lift

OLD = "_old"  # `m_old` is `m` as the step found it

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: arrays.divide,
    ast.Pow: arrays.power,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sqrt": lambda x: arrays.power(x, 0.5),
    "max": lambda a, b: lift(a).maximum(b),
    "abs": abs,
}
_MISTAKEN_OPERATORS: dict[type, tuple[ast.operator, ...]] = {
    ast.Add: (ast.Sub(), ast.Mult()),
    ast.Sub: (ast.Add(),),
    ast.Mult: (ast.Div(), ast.Add()),
    ast.Div: (ast.Mult(),),
    ast.Pow: (ast.Mult(),),
}


@dataclass(frozen=True)
class Vocabulary:
    """What the variables of one algorithm's lines mean."""

    stored: tuple[tuple[str, str], ...]  # each variable that is kept, and its key in the state
    mistaken: tuple[tuple[str, str], ...]  # a variable, and an expression written in its place
    meant: tuple[str, ...] = ()  # edited lines that are published variants


@dataclass(frozen=True)
class Edit:
    """Either `line` is replaced by `expression`, or that is what gets stored as `name`."""

    line: str
    name: str
    expression: ast.expr
    of_store: bool = False

    @property
    def text(self) -> str:
        return f"{self.name} = {ast.unparse(self.expression)}"


@functools.cache
def _parsed(line: str) -> tuple[str, ast.expr]:
    name, _, expression = line.partition(" = ")
    return name, _expression(expression)


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def run(lines: tuple[str, ...], given: Mapping[str, Any], edit: Edit) -> dict[str, Any]:
    """Every variable's final value. An edit of a line that is not among these changes nothing."""
    values = dict(given)
    for line in lines:
        name, expression = _parsed(line)
        is_edited = line == edit.line and not edit.of_store
        values[name] = _value(edit.expression if is_edited else expression, values)
    if edit.of_store and edit.line in lines:
        values[edit.name] = _value(edit.expression, values)
    return values


def _value(node: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return values[node.id]
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_value(node.left, values), _value(node.right, values))
    if isinstance(node, ast.Call):
        return _FUNCTIONS[_called(node)](*(_value(argument, values) for argument in node.args))
    return float(node.value)


def _called(node: ast.Call) -> str:
    return node.func.id if isinstance(node.func, ast.Name) else ""


@functools.cache
def edits(lines: tuple[str, ...], vocabulary: Vocabulary) -> tuple[Edit, ...]:
    """Each differs from the lines in one place. Those that leave something out come first."""
    found: dict[tuple[str, str, bool], Edit] = {}
    mistaken = [(name, _expression(text)) for name, text in vocabulary.mistaken]
    kinds = (_omissions, functools.partial(_confusions, mistaken), _other_operations, _brackets)
    for kind in kinds:
        for line in lines:
            name, expression = _parsed(line)
            for edited in _anywhere(expression, kind):
                edit = Edit(line, name, edited)
                if edit.text != line:
                    found.setdefault((line, edit.text, False), edit)
    return (*_stores(lines, vocabulary), *sorted(found.values(), key=_loses_the_rate))


def _loses_the_rate(edit: Edit) -> bool:
    """That is rare, and with round settings it often gives the first step of a likelier slip."""
    return any(rate in edit.line and rate not in edit.text for rate in ("lr *", "lr /", "size *"))


def _anywhere(node: ast.expr, kind: Callable[[ast.expr], Iterator[ast.expr]]) -> Iterator[ast.expr]:
    yield from kind(node)
    if isinstance(node, ast.BinOp):
        yield from (ast.BinOp(left, node.op, node.right) for left in _anywhere(node.left, kind))
        yield from (ast.BinOp(node.left, node.op, right) for right in _anywhere(node.right, kind))
    elif isinstance(node, ast.Call):
        for index, argument in enumerate(node.args):
            for edited in _anywhere(argument, kind):
                yield ast.Call(node.func, [*node.args[:index], edited, *node.args[index + 1 :]], [])


def _omissions(node: ast.expr) -> Iterator[ast.expr]:
    if isinstance(node, ast.BinOp):
        yield from (node.left, node.right)
    elif isinstance(node, ast.Call):
        yield from node.args


def _confusions(mistaken: list[tuple[str, ast.expr]], node: ast.expr) -> Iterator[ast.expr]:
    """Throughout `node`, so that a wrong rate in a `lerp` changes both of its terms."""
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    for name, instead in mistaken:
        if name in names:
            yield _substituted(node, {name: instead})
            if isinstance(instead, ast.Name) and instead.id in names:
                yield _substituted(node, {name: instead, instead.id: ast.Name(name)})


def _substituted(node: ast.expr, by: Mapping[str, ast.expr]) -> ast.expr:
    if isinstance(node, ast.BinOp):
        left, right = _substituted(node.left, by), _substituted(node.right, by)
        if isinstance(node.op, ast.Sub) and isinstance(right, ast.BinOp):  # 1 - (1 - x) is x
            if isinstance(right.op, ast.Sub) and ast.dump(left) == ast.dump(right.left):
                return right.right
        return ast.BinOp(left, node.op, right)
    if isinstance(node, ast.Call):
        return ast.Call(node.func, [_substituted(argument, by) for argument in node.args], [])
    return by.get(node.id, node) if isinstance(node, ast.Name) else node


def _other_operations(node: ast.expr) -> Iterator[ast.expr]:
    if isinstance(node, ast.BinOp):
        left, op, right = node.left, node.op, node.right
        yield from (ast.BinOp(left, other, right) for other in _MISTAKEN_OPERATORS[type(op)])
        if isinstance(op, ast.Sub | ast.Div):
            yield ast.BinOp(right, op, left)
        if not isinstance(op, ast.Pow):
            yield ast.BinOp(node, op, right)  # applied twice
        if isinstance(op, ast.Mult):
            yield ast.BinOp(left, op, node)
        if isinstance(op, ast.Div):  # a root that belongs to another divisor
            yield ast.BinOp(left, op, ast.Call(ast.Name("sqrt"), [right], []))
    elif isinstance(node, ast.Call) and _called(node) == "sqrt":
        yield ast.BinOp(node.args[0], ast.Pow(), ast.Constant(2))
        yield ast.BinOp(node.args[0], ast.Div(), ast.Constant(2))  # x ** 1 / 2


def _brackets(node: ast.expr) -> Iterator[ast.expr]:
    if isinstance(node, ast.BinOp):
        left, op, right = node.left, node.op, node.right
        if isinstance(left, ast.BinOp):
            yield ast.BinOp(left.left, left.op, ast.BinOp(left.right, op, right))
        if isinstance(right, ast.BinOp):
            yield ast.BinOp(ast.BinOp(left, op, right.left), right.op, right.right)
        if isinstance(left, ast.Call) and len(left.args) == 1:
            yield ast.Call(left.func, [ast.BinOp(left.args[0], op, right)], [])
    elif isinstance(node, ast.Call) and isinstance(inner := node.args[0], ast.BinOp):
        if len(node.args) == 1:
            yield ast.BinOp(ast.Call(node.func, [inner.left], []), inner.op, inner.right)


def _stores(lines: tuple[str, ...], vocabulary: Vocabulary) -> Iterator[Edit]:
    parsed = [_parsed(line) for line in lines]
    for position, (line, (name, _)) in enumerate(zip(lines, parsed, strict=True)):
        if name not in dict(vocabulary.stored):
            continue
        yield Edit(line, name, ast.Name(name + OLD), of_store=True)
        aliases = {name}  # what an in-place op on the stored tensor would have given
        for later, expression in parsed[position + 1 :]:
            for node in ast.walk(expression):
                if isinstance(node, ast.BinOp | ast.Call) and _receiver(node) in aliases:
                    yield Edit(line, name, node, of_store=True)
            if _receiver(expression) in aliases:
                aliases.add(later)


def _receiver(node: ast.expr) -> str:
    """The `x` of `x.sqrt_().div_(c)`."""
    if isinstance(node, ast.BinOp):
        return _receiver(node.left)
    if isinstance(node, ast.Call):
        return _receiver(node.args[0])
    return node.id if isinstance(node, ast.Name) else ""
