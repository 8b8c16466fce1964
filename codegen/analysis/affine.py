"""Indices as affine forms, which show how far one moves and which are equal or a constant apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch

from .. import ir
from ..ir import Const, Expr, Load, Size, Var
from ..ir.formula import SHORT_AXIS

INDEX_DTYPES = (torch.int32, torch.int64)
# The term that takes a constant times a long stride. That is an argument of its kernel, and no literal.
_ONE = ir.const(1, torch.int64)


class Affine(NamedTuple):
    """The sum of the offset and of each term times its factor. A term is whatever is not affine itself."""

    terms: tuple[tuple[Expr, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(value: Expr) -> Affine:
        return Affine(((value, 1),))

    @property
    def base(self) -> Hashable:
        """Equal for forms that are a literal apart."""
        return frozenset(self.terms)

    def step(self, variable: Var) -> int | None:
        """How far it moves with a variable, or None if that is not regular."""
        is_regular = all(term is variable or variable not in term.free for term, _ in self.terms)
        return dict(self.terms).get(variable, 0) if is_regular else None


def combination(scaled: Iterable[tuple[Affine, int]], offset: int = 0) -> Affine:
    terms: Counter[Expr] = Counter()
    for form, scale in scaled:
        offset += scale * form.offset
        for term, factor in form.terms:
            terms[term] += scale * factor
    return Affine(tuple((term, factor) for term, factor in terms.items() if factor), offset)


def _summands(node: Expr) -> Sequence[tuple[Expr, int]]:
    """The operands of an affine op, each with its factor."""
    if node.dtype not in INDEX_DTYPES:
        return ()
    if ir.is_op(node, "add", "sub"):
        return (node.args[0], 1), (node.args[1], 1 if ir.is_op(node, "add") else -1)
    if ir.is_op(node, "mul") and isinstance(node.args[1], Const | Size):
        return [(node.args[0], int(node.args[1].value))]
    # Any other cast may wrap around.
    if ir.is_op(node, "cast") and ir.is_op(wide := node.args[0], "cast") and wide.dtype == torch.int64:
        return [(wide.args[0], 1)] if wide.args[0].dtype == node.dtype else ()
    return ()


class Forms(dict[Expr, Affine]):
    """Finds each expression's form when it is first asked for."""

    def __missing__(self, root: Expr) -> Affine:
        for node in ir.walk([root], lambda x: () if x in self else [arg for arg, _ in _summands(x)]):
            if node in self:
                continue
            if summands := _summands(node):
                self[node] = self._sum(summands)
            elif isinstance(node, Const) and node.dtype in INDEX_DTYPES:
                self[node] = Affine((), int(node.value))
            else:
                self[node] = Affine.of(node)
        return self[root]

    def _sum(self, summands: Iterable[tuple[Expr, int]]) -> Affine:
        forms = ((self[node], scale) for node, scale in summands)
        return combination(
            (form if abs(scale) <= SHORT_AXIS else Affine((*form.terms, (_ONE, form.offset))), scale)
            for form, scale in forms
        )

    def address(self, load: Load) -> Affine:
        return self._sum(zip(load.args, load.buffer.strides, strict=True))


def steps(index: Expr, roughly: bool = False) -> dict[Var, int] | None:
    """How far an index moves for a step of each variable, or None if it is not affine.

    With `roughly`, clamps and casts count for nothing, and whatever else is not affine is left out.
    """
    found: Counter[Var] = Counter()
    pending = [(index, 1)]
    while pending:
        node, scale = pending.pop()
        if isinstance(node, Var):
            found[node] += scale
        elif not node.free:
            continue
        elif summands := _summands(node):
            pending += [(arg, scale * factor) for arg, factor in summands]
        elif not roughly:
            return None
        elif ir.is_op(node, "minimum", "maximum", "cast"):
            pending.append((node.args[0], scale))
    return found


def clamped(node: Expr) -> tuple[Expr, Size | None]:
    """The index and the last position that a clamp has, or else the node and None."""
    if ir.is_op(node, "minimum") and ir.is_op(node.args[0], "maximum"):
        (index, floor), last = node.args[0].args, node.args[1]
        if ir.is_const(floor, 0) and isinstance(last, Size):
            return index, last
    return node, None


def address_terms(access: Load) -> list[Expr]:
    """What to add to the buffer's pointer. Short strides are literals, which saves address arithmetic."""
    buffer, terms = access.buffer, []
    for axis, (index, stride) in enumerate(zip(access.args, buffer.strides, strict=True)):
        literal = stride <= SHORT_AXIS or (buffer.fields and axis == len(buffer.shape) - 2)
        factor = ir.const(stride, index.dtype) if literal else ir.size(stride, (buffer, axis), index.dtype)
        terms.append(index * factor)
    return [term for term in terms if not ir.is_const(term, 0)]
