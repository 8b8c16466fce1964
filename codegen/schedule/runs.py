"""Takes a loop's terms in short runs, where a reduction's merge costs far more than one of its terms."""

from __future__ import annotations

from dataclasses import replace

from codegen import ir
from codegen.ir import Expr, Fold, Part, Var
from codegen.program import Kernel
from codegen.reductions import REDUCTIONS

MERGED_TERMS = 8


def _run_of(over: Var) -> Var:
    """Its position is beyond that of a two-level sum's outer variable."""
    return ir.var(over.level, over.position + 2, over.extent, over.dtype)


def merged_together(kernel: Kernel) -> Kernel:
    """Unroll a few terms and merge them at once: a logsumexp then rescales once a run, not once a term."""
    folds = [node for node in kernel.task.nodes() if isinstance(node, Fold)]
    gaining = {fold.var for fold in folds if REDUCTIONS[fold.reduction].merge_many} & kernel.unroll.keys()

    def regroup(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Part) or node.fold.var not in gaining:
            return node
        fold, reduction = node.fold, REDUCTIONS[node.fold.reduction]
        (start, stop, step), run = fold.span, _run_of(fold.var)
        length = ir.const(MERGED_TERMS, run.dtype)
        left_over = ir.apply("fmod", ir.apply("sub", stop, start), length)
        middle = ir.apply("maximum", ir.apply("sub", stop, left_over), start)
        terms = [
            ir.substitute(fold.operands, fold.var, ir.apply("add", run, ir.const(k, run.dtype)))
            for k in range(MERGED_TERMS)
        ]
        whole_runs = ir.fold(fold.reduction, run, reduction.joined(terms), (start, middle, length))
        rest = ir.fold(fold.reduction, fold.var, fold.operands, (middle, stop, step))
        return reduction.extend(ir.parts(whole_runs), ir.parts(rest))[node.position]

    unroll = {_run_of(over): 1 for over in gaining} | {
        v: n for v, n in kernel.unroll.items() if v not in gaining
    }
    return replace(
        kernel, task=kernel.task.computing(ir.transform(kernel.task.values, regroup)), unroll=unroll
    )
