"""Makes two loops of a fold that keeps the best groups of its terms. Every schedule of one must apply it."""

from __future__ import annotations

from dataclasses import replace

from .. import ir
from ..ir import Expr, Fold
from ..ir.formula import BestGroups
from ..ir.kernels import AnyKernel
from ..ir.reductions import State
from ..ir.sizes import ceil_div


def as_loops(kernel: AnyKernel) -> AnyKernel:
    """The inner loop finds a group's best, and the outer one puts that in its place."""
    return replace(kernel, task=kernel.task.regrouped(_nested))


def _nested(fold: Fold) -> State | None:
    if not isinstance(fold.reduction, BestGroups) or fold.reduction.width == 1:
        return None
    (kept, width, descending, _), over, (start, stop, one) = fold.reduction, fold.var, fold.span
    step = ir.companion(over, "runs", ceil_div(over.extent, width), over.dtype)
    group: Expr = step
    span = ir.whole(step)
    if not fold.is_total:
        # A mask's infinities fill a short row, lowest positions first. So the first groups that are skipped
        # count after all, and the loop takes them in the steps around its own.
        first, end = ir.apply("quotient", start, width), ir.apply("quotient", stop + (width - 1), width)
        begin = ir.apply("maximum", first - kept, 0)
        span = begin, ir.apply("minimum", end + begin - first + kept, span[1]), one
        group = ir.apply("where", ir.apply("lt", step, first), step - begin, step)
    members = group * width, ir.apply("minimum", group * width + width, ir.length(over)), one
    best = ir.reduced("max" if descending else "nanmin", over, fold.operands[0], members)
    return ir.parts(ir.fold(fold.reduction, step, (best, group, *fold.operands[2:]), span))
