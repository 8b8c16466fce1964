"""Formulas with soft dynamic time warping, whose loops the compiler could only unroll.

torch computes the warping for a strip of the pairs at a time, and the rest of the formula reads it as data.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from lazyops._compat import torch_internals
from lazyops.keops._evaluation import Data, Layout, pairs_of, reduced
from lazyops.keops._operations import calculus
from lazyops.keops._reductions import Reduction
from lazyops.keops._terms import FlatTerms

NAME = "SoftDTW_SqDist"
# How many cells of the pairs' tables a strip holds. A gradient keeps a few numbers for each.
STRIP_CELLS = 2**22


def takes(formula: FlatTerms) -> bool:
    names = {step[0] for step in formula.steps}
    return NAME in names and names.isdisjoint(calculus.OPERATIONS)


def reduced_in_strips(formula: FlatTerms, reduction: Reduction, data: Data) -> list[Tensor]:
    *batch, rows, columns = pairs_of(data.layouts)
    kept, summed = (columns, rows) if reduction.axis == 0 else (rows, columns)
    has_gradient = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in data.values)
    cells = max(layout.dim for layout in data.layouts) ** (2 if has_gradient else 1)
    height = max(STRIP_CELLS // max(math.prod(batch) * summed * cells, 1), 1)

    def strip(start: int) -> list[Tensor]:
        return _reduced(formula, reduction, _narrowed(data, 1 - reduction.axis, slice(start, start + height)))

    recomputes = has_gradient and height < kept and not torch_internals.in_transform()
    strips = [
        checkpoint(strip, start, use_reentrant=False) if recomputes else strip(start)
        for start in range(0, kept or 1, height)
    ]
    return [torch.cat(parts, len(batch)) for parts in zip(*strips, strict=True)]


def _narrowed(data: Data, category: int, part: slice) -> Data:
    layouts, values = list(data.layouts), list(data.values)
    for slot, layout in enumerate(data.layouts):
        if layout.category == category:
            values[slot] = values[slot].reshape(*layout.batch, layout.length, layout.dim)[..., part, :]
            layouts[slot] = layout._replace(shape=values[slot].shape, length=values[slot].shape[-2])
    return data._replace(layouts=tuple(layouts), values=values)


def _reduced(formula: FlatTerms, reduction: Reduction, data: Data) -> list[Tensor]:
    steps = list(formula.steps)
    for position, (name, _, operands) in enumerate(formula.steps):
        if name == NAME:
            before = FlatTerms(tuple(steps[:position]), operands)
            series = reduced(before, Reduction(None, reduction.axis), data)
            wide = torch.promote_types(data.dtype, torch.float32)
            table = _soft_warping(*(each.to(wide) for each in series)).to(data.dtype)
            steps[position] = ("Var", len(data.layouts), ())
            layouts = (*data.layouts, Layout(table.shape, (), 1, 1, None))
            data = data._replace(layouts=layouts, values=[*data.values, table])
    return reduced(FlatTerms(tuple(steps), formula.outputs), reduction, data)


def _soft_warping(x: Tensor, y: Tensor, gamma: Tensor) -> Tensor:
    """By antidiagonals of the table of costs over -gamma. Entry i + 1 of one is its cell in row i."""
    n, m, backwards = x.shape[-1], y.shape[-1], y.flip(-1)
    outer = torch.broadcast_shapes(x.shape[:-1], y.shape[:-1], gamma.shape[:-1])
    last = x.new_full((n + 1,), -math.inf).expand(*outer, -1)
    earlier = pad(x.new_zeros(1), (0, n), value=-math.inf).expand(*outer, -1)
    for diagonal in range(n + m - 1):
        start, stop = max(diagonal - m + 1, 0), min(diagonal + 1, n)
        gaps = x[..., start:stop] - backwards.narrow(-1, m - 1 - diagonal + start, stop - start)
        neighbours = earlier[..., start:stop], last[..., start:stop], last[..., start + 1 : stop + 1]
        scores = torch.stack(neighbours).logsumexp(0) - gaps.square() / gamma
        earlier, last = last, pad(scores, (start + 1, n - stop), value=-math.inf)
    return -gamma * last[..., n:]
