"""The best few terms of each row under a block mask, in one pass that keeps them in registers.

Each lane has a row and its sorted list, and computes a tile of keys at a time. An insertion costs all lanes
the same whether or not they need it, so they first note which keys may enter, and then insert side by side.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ... import ir
from ...analysis import code_size
from ...analysis.loops import Loop
from ...ir import Var
from ...ir.kernels import RANKED_TERMS, GpuKernel, RankingKernel
from ...ir.tasks import Task
from ...transform import ranged_loops
from .. import costs, products
from ..config import Refusal
from ..drafts import Draft
from ..planner import Answers, Context, loop_of
from . import direct, product
from .direct import GpuDraft

LANES = 32
TERMS = (RANKED_TERMS, 16, 8, 4)
# For the estimate: a warp inserts so many times as often as one row would, at this cost for each place.
INSERTIONS, PLACE_INSTRUCTIONS = 3, 8


def schedule(task: Task, context: Context) -> Answers:
    loop = loop_of(task)
    assert loop.sparsity is not None
    most = code_size.most_copies(ir.dependents(loop.operands, loop.var))
    drafts = [_packed(task, loop, context)] if most >= TERMS[0] else []
    if not drafts or not drafts[0].packing:
        most = max(min(most, 2 * loop.sparsity.width), TERMS[-1])
        drafts = [Draft(_kernel(task, loop, terms)) for terms in TERMS if terms <= most]

    def apply(draft: GpuDraft) -> Iterator[GpuKernel]:
        for packing in draft.packing:
            yield from context.plan(packing, "pack")
        kernel = replace(draft.kernel, seconds=_seconds(replace(draft, packing=()), context))
        yield context.in_two_levels(ranged_loops.skipping(kernel))

    return direct.candidates("ranking", drafts, partial(_seconds, context=context), apply, descending=True)


def _kernel(task: Task, loop: Loop, terms: int) -> GpuKernel:
    blocks = {loop.var: terms, task.axes[-1]: LANES}
    summary = "Ranking: each lane keeps a row's best terms in order."
    return RankingKernel("ranking", task, blocks, summary, warps=1, eager=loop.var)


def _packed(task: Task, loop: Loop, context: Context) -> GpuDraft:
    """Long vectors are multiplied as in the product schedule. Its loads need a term for each lane."""
    kernel, rows = _kernel(task, loop, TERMS[0]), task.axes[-1]
    packing, unroll = list[Task](), dict[Var, int]()
    # The rows of panels are padded, and so may take more room than those of a product.
    generous = replace(context, data_bytes=context.data_bytes * 4 // 3 + 2**25)
    for inner in products.inner_loops(loop):
        operands = products.operands_of(inner, rows, loop.var)
        if isinstance(operands, Refusal):
            continue
        packed, own = product.with_packed(task, operands, inner.var, kernel.blocks)
        if generous.can_pack([x for each in (*packing, *own) for x in each.writes()], rows.dtype):
            task, packing = packed, [*packing, *own]
            unroll |= (
                {inner.var: product.NESTED_UNROLL} if products.is_light_step(inner, rows, loop.var) else {}
            )
    return Draft(
        replace(kernel, task=task, unroll=unroll, stages=product.NESTED_STAGES), packing=tuple(packing)
    )


def _seconds(draft: GpuDraft, context: Context) -> float:
    """Those of the best key alone, and of the insertions."""
    task, loop = draft.kernel.task, loop_of(draft.kernel.task)
    best = ir.reduced("min", loop.var, loop.operands[0], loop.span)
    plain = replace(draft.kernel, task=Task(task.axes, task.targets[:1], (best,)))
    kept, rows = len(loop.states) // 2, math.prod(axis.extent for axis in task.axes)
    insertions = INSERTIONS * kept * math.log1p(loop.most_terms / kept)
    inserting = costs.Work(Counter(plain=int(rows * insertions * kept * PLACE_INSTRUCTIONS)), launches=0)
    works = costs.work_of(plain), inserting, *map(costs.of_copy, draft.packing)
    return sum(work.seconds(context.architecture) for work in works)
