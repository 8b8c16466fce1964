"""Spells equal addresses alike, so that their loads are one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from .. import ir
from ..analysis.affine import INDEX_DTYPES, Forms
from ..ir import Expr, Load
from ..ir.formula import SHORT_AXIS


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
            return indices.setdefault((node.dtype, node.free, forms[node].base, forms[node].offset), node)
        address = forms.address(node)
        group, near = (node.buffer, node.free, address.base), address.offset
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
    index[axis] = ir.cast(index[axis], torch.int64) + distance // strides[axis]
    return ir.load(load.buffer, index)
