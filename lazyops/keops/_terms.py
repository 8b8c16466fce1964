"""KeOps formulas: trees of named operations on vectors, over variables that may have no data yet.

They become graph nodes only at a reduction, when every size is known.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from lazyops._codegen.vocabulary import traversal
from lazyops._graph import Shape

# A variable's category. The first two are also the axes that a reduction can run along.
ROW, COLUMN, PARAMETER = range(3)
CATEGORY_NAMES = ("Vi", "Vj", "Pm")
INFIX = {
    "Add": "+", "Subtract": "-", "Mult": "*", "Divide": "/", "Scalprod": "|",
    "LessThan": "<", "LessOrEqual": "<=",
}  # fmt: skip
# The text of a formula with shared parts can be exponentially long.
MAX_TEXT = 2**16


class Source:
    """A variable's data: an array of `length` vectors for each batch, a list of numbers or one number."""

    __slots__ = ("batch", "data", "length")

    def __init__(self, data: Any, batch: Shape = (), length: int = 1) -> None:
        self.data, self.batch, self.length = data, batch, length


class Variable(NamedTuple):
    """Its origin is its data, or the position of the argument that will bring them."""

    origin: Source | int
    dim: int
    category: int

    @property
    def source(self) -> Source:
        assert isinstance(self.origin, Source)
        return self.origin


class Term:
    """A vector of `dim` numbers for each pair (i, j). The parameters of a "Var" are a `Variable`."""

    __slots__ = ("dim", "name", "operands", "parameters")

    def __init__(self, name: str, operands: tuple[Term, ...], parameters: Any, dim: int) -> None:
        self.name, self.operands, self.parameters, self.dim = name, operands, parameters, dim


# A name, parameters, and the positions of earlier steps. The parameter of a "Var" is its slot.
FlatTerm = tuple[str, Any, tuple[int, ...]]


class FlatTerms(NamedTuple):
    """Terms without their variables, as part of a cache's key."""

    steps: tuple[FlatTerm, ...]
    outputs: tuple[int, ...]


def variable(origin: Source | int, dim: int, category: int) -> Term:
    return Term("Var", (), Variable(origin, dim, category), dim)


def number(value: float) -> Term:
    """An integer is part of the formula. A float is data, so that changing it compiles nothing."""
    if isinstance(value, int):
        return Term("IntCst", (), (int(value),), 1)
    return variable(Source(value), 1, PARAMETER)


def argument_count(variables: Sequence[Variable]) -> int:
    """How many arguments a call takes, which need not all be used."""
    return 1 + max((each.origin for each in variables if isinstance(each.origin, int)), default=-1)


def walk(roots: Sequence[Term]) -> list[Term]:
    return traversal.post_order(roots, operator.attrgetter("operands"))


def flatten(roots: Sequence[Term]) -> tuple[FlatTerms, list[Variable]]:
    """The formula, and the variable in each of its slots."""
    positions: dict[Term, int] = {}
    slots: dict[Variable, int] = {}
    steps: list[FlatTerm] = []
    for term in walk(roots):
        parameters = slots.setdefault(term.parameters, len(slots)) if term.name == "Var" else term.parameters
        positions[term] = len(steps)
        steps.append((term.name, parameters, tuple([positions[operand] for operand in term.operands])))
    return FlatTerms(tuple(steps), tuple([positions[root] for root in roots])), list(slots)


def transposed(root: Term) -> Term:
    """With the roles of i and j exchanged."""
    done: dict[Term, Term] = {}
    for term in walk([root]):
        parameters = term.parameters
        if term.name == "Var" and parameters.category != PARAMETER:
            parameters = parameters._replace(category=1 - parameters.category)
        done[term] = Term(term.name, tuple([done[each] for each in term.operands]), parameters, term.dim)
    return done[root]


def variable_names(variables: Sequence[Variable]) -> list[str]:
    """Those with data are numbered after the symbolic ones."""
    free, names = argument_count(variables), []
    for origin, dim, category in variables:
        names.append(f"Var({origin if isinstance(origin, int) else free},{dim},{category})")
        free += isinstance(origin, Source)
    return names


def spelled(formula: FlatTerms, names: Sequence[str], output: int = 0) -> str:
    """In the syntax of formula strings."""
    pieces: list[str] = []
    length = 0
    pending: list[int | str] = [formula.outputs[output]]
    while pending and length < MAX_TEXT:
        item = pending.pop()
        if isinstance(item, str):
            pieces.append(item)
            length += len(item)
        else:
            pending += reversed(_parts(formula.steps[item], names))
    return "".join(pieces) + "..." * bool(pending)


def _parts(step: FlatTerm, names: Sequence[str]) -> list[int | str]:
    name, parameters, operands = step
    if name == "Var":
        return [names[parameters]]
    if name in INFIX:
        return ["(", operands[0], f" {INFIX[name]} ", operands[1], ")"]
    written = [str(list(each) if isinstance(each, tuple) else each) for each in parameters]
    arguments: list[int | str] = [*operands, *written]
    return [f"{name}(", *[part for each in arguments for part in (", ", each)][1:], ")"]
