"""Lazy expressions as graphs, and their text.

A node is a `Leaf` or an `Operation`. Each is printed once, as a named intermediate, so the text grows with the graph
and not with its paths. Nothing here recurses. `torch.compile` reads all but `_printed`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._tracing import constant, identities

_KINDS = ("Vi", "Vj", "Pm")
# Whole numbers up to this size are compiled in. All other numbers are data, so that changing one compiles nothing.
_LARGEST_LITERAL = 16
_CONDITION = re.compile(r"[<>]|[=!]=|^(Step|Less|Equal|NotEqual)")


class Leaf:
    """A variable: an array, or an argument of a later call."""

    def __init__(self, source: Any, array: Any, dim: int, axis: int, position: int | None = None) -> None:
        self.source = source
        """What the user gave. Leaves of one source and one axis are one variable."""
        self.array, self.dim, self.axis, self.position = array, dim, axis, position

    def is_same(self, other: Leaf) -> bool:
        is_alike = (self.position, self.axis, self.dim) == (other.position, other.axis, other.dim)
        return is_alike and (self.position is not None or self.source is other.source)


class Operation:
    """A template, and the nodes that fill it. A number that is data has that in their place."""

    def __init__(self, template: str, operands: Sequence[Node] = (), number: float | None = None) -> None:
        self.template, self.operands, self.number = template, operands, number


Node: TypeAlias = "Leaf | Operation"


def number(value: Any) -> Node:
    if isinstance(value, int) and abs(value) <= _LARGEST_LITERAL:
        return Operation(f"IntCst({int(value)})")
    return Operation("{}", (), float(value))


def _walk(roots: Sequence[Node], visit: Callable[[Any, list[Any]], Any]) -> list[Any]:
    """Visits each node once, with the results of its operands."""
    identity = identities()
    results: dict[int, Any] = {}
    pending: list[Any] = list(reversed(roots))
    while pending:
        node = pending[-1]
        if identity(node) in results:
            pending.pop()
        elif isinstance(node, Leaf):
            results[identity(pending.pop())] = visit(node, [])
        else:
            waiting = [child for child in node.operands if identity(child) not in results]
            if waiting:
                pending.extend(reversed(waiting))
            else:
                results[identity(pending.pop())] = visit(node, [results[identity(child)] for child in node.operands])
    return [results[identity(root)] for root in roots]


def transposed(root: Node) -> Node:
    def visit(node: Any, operands: list[Any]) -> Node:
        if isinstance(node, Operation):
            return Operation(node.template, operands, node.number)
        return node if node.axis == 2 else Leaf(node.source, node.array, node.dim, 1 - node.axis, node.position)

    return _walk([root], visit)[0]


class Text(NamedTuple):
    formula: str
    weight: str | None
    aliases: tuple[str, ...]
    leaves: list[Leaf]
    """One for each alias."""


def text_of(root: Node, weight: Node | None = None) -> Text:
    # Each has a template, its number if that is 0 or 1, and its operands.
    statements: list[tuple[str, str, tuple[str, ...]]] = []
    numbers: list[float] = []
    names: dict[tuple[int, int, int], str] = {}
    leaves: list[Leaf] = []
    aliases: list[str] = []
    identity = identities()

    def visit(node: Any, operands: list[Any]) -> str:
        if isinstance(node, Leaf):
            key = (identity(node.source) if node.position is None else -1 - node.position, node.axis, node.dim)
            if key not in names:
                names[key] = f"{'xyp'[node.axis]}{len(leaves)}"
                aliases.append(f"{names[key]}={_KINDS[node.axis]}({node.dim})")
                leaves.append(node)
            return names[key]
        if node.number is None:
            statements.append((node.template, "", tuple(operands)))
        else:
            literal = "0" if node.number == 0 else "1" if node.number == 1 else ""
            statements.append((node.template, literal, (f"Elem(numbers,{len(numbers)})",)))
            numbers.append(node.number)
        return f"t{len(statements) - 1}"

    results = _walk([root] if weight is None else [root, weight], visit)
    if numbers:
        aliases.append(f"numbers=Pm({len(numbers)})")
        leaves.append(Leaf(numbers, numbers, len(numbers), 2))
    return Text(
        _printed(tuple(statements)) + results[0], None if weight is None else results[1], tuple(aliases), leaves
    )


@constant
def _printed(statements: tuple[tuple[str, str, tuple[str, ...]], ...]) -> str:
    lines: list[str] = []
    # 1.0 minus a condition is one too, which the compiler can tell only if that number is written out.
    conditions: set[str] = set()
    literals: dict[str, str] = {}
    for template, literal, operands in statements:
        name = f"t{len(lines)}"
        if literal or not operands:
            literals[name] = literal or name
        elif _CONDITION.search(template):
            conditions.add(name)
        elif not conditions.isdisjoint(operands):
            if all(operand in conditions or operand in literals for operand in operands):
                conditions.add(name)
            operands = tuple(literals.get(operand, operand) for operand in operands)
        lines.append(f"{name}={template.format(*operands)};\n")
    return "".join(lines)
