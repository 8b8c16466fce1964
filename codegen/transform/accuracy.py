"""Keeps long float32 sums accurate. One running accumulator is off by 1e-4 after 10^5 terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from .. import ir
from ..analysis import loops
from ..ir import Fold, Var, reductions
from ..ir.kernels import AnyKernel
from ..ir.reductions import State
from ..ir.sizes import ceil_div

MAX_STEPS = 256


@dataclass(frozen=True)
class Limits:
    # The most additions that one float32 accumulator takes.
    steps: int = MAX_STEPS


def sum_in_two_levels(kernel: AnyKernel, lengths: Mapping[Var, int], most_steps: int) -> AnyKernel:
    """Sum runs of a few hundred steps, then sum the runs. `lengths` has the loops that are split."""

    def steps(over: Var) -> int:
        return ceil_div(lengths.get(over, over.extent), kernel.blocks.get(over, 1))

    folds = kernel.task.folds()
    drifting = {fold.var for fold in folds if reductions.drifts(fold) and steps(fold.var) > most_steps}
    # A scan's carry would start afresh with every run.
    uninterrupted = {fold.var for fold in folds if loops.scans_along(fold.var, [fold, *fold.operands])}

    def regroup(fold: Fold) -> State | None:
        over = fold.var
        if fold.running or over not in drifting:
            return None
        if over in uninterrupted:
            return in_float64(fold)
        start, stop, _ = fold.span
        run = ir.companion(over, "two levels", over.extent, over.dtype)
        length = ir.const(most_steps * kernel.blocks.get(over, 1), over.dtype)
        span = (run, ir.apply("minimum", run + length, stop), ir.const(1, over.dtype))
        inner = ir.fold(fold.reduction, over, fold.operands, span)
        outer = ir.fold(fold.reduction, run, ir.parts(inner), (start, stop, length))
        return in_float64(outer) if steps(over) > most_steps**2 // 2 else ir.parts(outer)

    return replace(kernel, task=kernel.task.regrouped(regroup))


def in_float64(fold: Fold) -> State:
    if not reductions.drifts(fold):
        return ir.parts(fold)
    wide = ir.fold(fold.reduction, fold.var, [ir.cast(x, torch.float64) for x in fold.operands], fold.span)
    return [ir.cast(new, old.dtype) for new, old in zip(ir.parts(wide), fold.operands, strict=True)]
