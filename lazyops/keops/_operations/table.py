"""The table of operations, by their names in formula strings. The methods and the parser share it."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch

from lazyops._compat.torch_modes import untraced
from lazyops._errors import ShapeError
from lazyops._graph import MAX_LENGTH, Node, Shape, views
from lazyops.keops._operations import calculus, complex_numbers, elementwise, recurrences, vectors
from lazyops.keops._operations.definition import Operation, Value, as_parts, as_vector, require
from lazyops.keops._terms import FlatTerms, Term, number

OPERATIONS: dict[str, Operation] = {
    **elementwise.OPERATIONS,
    **vectors.OPERATIONS,
    **recurrences.OPERATIONS,
    **complex_numbers.OPERATIONS,
    **calculus.OPERATIONS,
}

_FORMULA_KINDS = "asvfc"
_EXPECTED = {
    **dict.fromkeys("asfc", "a formula"),
    **dict.fromkeys("id", "an integer"),
    "v": "a variable",
    "n": "a number",
    "l": "a list of integers",
}


def term(name: str, *arguments: Any) -> Term:
    """An operation on terms and parameters, checked. A number may stand for a formula."""
    kinds, _, defaults, _ = OPERATIONS[name]
    if missing := len(kinds) - len(arguments):
        if not 0 < missing <= len(defaults):
            count = f"{len(kinds)} argument{'s' * (len(kinds) > 1)}"
            expected = ", ".join(_EXPECTED[kind] for kind in kinds)
            raise TypeError(f"{name} takes {count} ({expected}), but got {len(arguments)}")
        arguments += defaults[-missing:]
    operands: list[Term] = []
    parameters: list[Any] = []
    for position, (kind, argument) in enumerate(zip(kinds, arguments, strict=True), 1):
        if kind != "f" or type(argument) is not Term:
            try:
                argument = _converted(kind, argument)
            except TypeError:
                given = "a formula" if isinstance(argument, Term) else repr(argument)
                raise TypeError(
                    f"argument {position} of {name} must be {_EXPECTED[kind]}, not {given}"
                ) from None
        (operands if kind in _FORMULA_KINDS else parameters).append(argument)
    dims = tuple([operand.dim for operand in operands])
    try:
        return Term(name, tuple(operands), tuple(parameters), _dimension(name, dims, *parameters))
    except ShapeError as expectation:
        facts = [f"dimension {dim}" for dim in dims] + [str(parameter) for parameter in parameters]
        raise ShapeError(f"{name} expects {expectation}, but got {' and '.join(facts)}") from None


def _converted(kind: str, argument: Any) -> Any:
    if kind in "id":
        return operator.index(argument)
    if kind == "l":
        return tuple(map(operator.index, argument))
    if isinstance(argument, Term):
        if kind == "n" or (kind == "v" and argument.name != "Var"):
            raise TypeError
        return argument
    if kind == "v" or not isinstance(argument, numbers.Real):
        raise TypeError
    value = int(argument) if isinstance(argument, numbers.Integral) else float(argument)
    return value if kind == "n" else number(value)


@untraced
@functools.lru_cache(maxsize=4096)
def _dimension(name: str, dims: tuple[int, ...], *parameters: Any) -> int:
    """That of the operation's value for a single pair. To build it is also to check the arguments."""
    operation, counts = OPERATIONS[name], set()
    for position, (kind, size) in enumerate(zip(operation.arguments, dims + parameters, strict=True), 1):
        require(kind != "s" or size == 1, f"a formula of dimension 1 as argument {position}")
        require(kind != "d" or size > 0, "a positive dimension")
        require(kind != "c" or size % 2 == 0, "complex vectors, which have even dimensions")
        if kind in "fc":
            counts.add(size // 2 if kind == "c" else size)
    single = "a single complex number" if operation.arguments == "cc" else "dimension 1"
    require(len(counts - {1}) <= 1, f"inputs of the same dimension or {single}")
    one, *vectors = (Node("input", None, (dim,), torch.float32) for dim in (1, *dims))
    dim = operation.dimension or as_vector(_built(name, vectors, parameters, one)).shape[-1]
    require(dim <= MAX_LENGTH, "a result of dimension at most 2**62")
    return dim


def _built(name: str, operands: Sequence[Value], parameters: Sequence[Any], one: Node) -> Value:
    kinds, function, *_ = OPERATIONS[name]
    given = [(as_parts if kind == "c" else as_vector)(x) for kind, x in zip(kinds, operands, strict=False)]
    return function(*(given or [one]), *parameters)


def build(formula: FlatTerms, variables: Sequence[Node], one: Node, pairs: Shape) -> list[Value]:
    """The values of the formula's outputs. `pairs` has the sizes of the batch axes, of i and of j."""
    variables, steps = list(variables), formula.steps
    for name, _, operands in steps:
        if name != "Var" and "v" in (kinds := OPERATIONS[name].arguments):
            slot = steps[operands[kinds.index("v")]][1]
            variables[slot] = views.broadcast_to(variables[slot], (*pairs, variables[slot].shape[-1]))
    values: list[Value] = []
    for name, parameters, operands in steps:
        if name == "Var":
            values.append(variables[parameters])
        else:
            values.append(_built(name, [values[k] for k in operands], parameters, one))
    return [values[output] for output in formula.outputs]
