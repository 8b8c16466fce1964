"""Index arithmetic as linear forms, which show the indices that are equal or a constant apart."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import torch

from .. import ir
from ..ir import Const, Expr, Load, Size, Var
from ..ir.formula import SHORT_AXIS

# Factors by what they multiply. The constant is in two parts: one that kernels may hold as a literal, and one
# that comes from long strides, which are their arguments.
Form = dict[Expr | str, int]
_NEAR, _FAR = "near", "far"
INDEX_DTYPES = (torch.int32, torch.int64)


def _combination(terms: Iterable[tuple[Form, int]]) -> Form:
    total: Form = {}
    for form, scale in terms:
        for atom, factor in form.items():
            key = _FAR if atom is _NEAR and abs(scale) > SHORT_AXIS else atom
            total[key] = total.get(key, 0) + factor * scale
    return {atom: factor for atom, factor in total.items() if factor}


class Forms(dict[Expr, Form]):
    """Finds each expression's form when it is first asked for."""

    def __missing__(self, root: Expr) -> Form:
        for node in ir.walk([root], lambda node: () if node in self else node.args):
            if node not in self:
                self[node] = self._from_operands(node)
        return self[root]

    def _from_operands(self, node: Expr) -> Form:
        if node.dtype not in INDEX_DTYPES:
            return {node: 1}
        if isinstance(node, Const):
            return {_NEAR: int(node.value)} if node.value else {}
        if ir.is_op(node, "add", "sub"):
            left, right = node.args
            return _combination([(self[left], 1), (self[right], 1 if ir.is_op(node, "add") else -1)])
        if ir.is_op(node, "mul") and isinstance(node.args[1], Const | Size):
            return _combination([(self[node.args[0]], int(node.args[1].value))])
        # Any other cast may wrap around.
        if ir.is_op(node, "cast") and ir.is_op(wide := node.args[0], "cast") and wide.dtype == torch.int64:
            return self[wide.args[0]] if wide.args[0].dtype == node.dtype else {node: 1}
        return {node: 1}

    def address(self, load: Load) -> Form:
        return _combination(zip((self[at] for at in load.args), load.buffer.strides, strict=True))

    def step(self, node: Expr, variable: Var) -> int | None:
        """How far an index or a load's address moves with a variable, or None if that is not regular."""
        form = self.address(node) if isinstance(node, Load) else self[node]
        is_regular = all(isinstance(atom, Var | str) or variable not in atom.free for atom in form)
        return form.get(variable, 0) if is_regular else None


def clamped(node: Expr) -> tuple[Expr, Size | None]:
    """The index and the last position that a clamp has, or else the node and None."""
    if ir.is_op(node, "minimum") and ir.is_op(node.args[0], "maximum"):
        (index, floor), last = node.args[0].args, node.args[1]
        if ir.is_const(floor, 0) and isinstance(last, Size):
            return index, last
    return node, None


def apart(form: Form) -> tuple[Hashable, int]:
    """A key that is equal for forms a literal apart, and that literal."""
    return frozenset(item for item in form.items() if item[0] is not _NEAR), form.get(_NEAR, 0)


def shared(roots: Sequence[Expr]) -> list[Expr]:
    """Equal indices get one spelling, and so do loads of one address. What follows from them is then shared.

    Loads that are a constant apart add it in 64 bits, which the GPU does within the load's instruction.
    """
    forms = Forms()
    indices: dict[Hashable, Expr] = {}
    anchors: dict[Hashable, tuple[Load, int]] = {}
    loads: dict[Hashable, Load] = {}

    def respell(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Load):
            if node.dtype not in INDEX_DTYPES or not ir.is_op(node, "add", "sub", "mul"):
                return node
            return indices.setdefault((node.dtype, node.free, frozenset(forms[node].items())), node)
        base, near = apart(forms.address(node))
        group = (node.buffer, node.free, base)
        anchor, start = anchors.setdefault(group, (node, near))
        return loads.setdefault((group, near), _moved(anchor, near - start) or node)

    return ir.transform(roots, respell)


def _moved(load: Load, distance: int) -> Load | None:
    """The element that is so many further on in memory, if a short stride leads there."""
    strides = load.buffer.strides
    axes = [k for k, stride in enumerate(strides) if 0 < stride <= SHORT_AXIS and distance % stride == 0]
    if not axes:
        return None
    axis, index = axes[-1], list(load.args)
    step = ir.const(distance // strides[axis], torch.int64)
    index[axis] = ir.apply("add", ir.cast(index[axis], torch.int64), step)
    return ir.load(load.buffer, index)
