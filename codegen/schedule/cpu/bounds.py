"""Tables of extremes by tile, for `transform/masks.py`. A program reads one tile of each operand."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ... import ir
from ...analysis import access
from ...ir import Expr, Part, Var
from ...ir.kernels import CpuKernel, Kernel
from ...ir.tasks import Task
from ..planner import Context, only
from . import cycles
from .lanes import HELD_LANES


def kernels(task: Task, context: Context) -> Iterator[Kernel]:
    task = task.computing(list(map(_contiguous_first, task.values)))
    lanes = ir.ordered({value.fold.var for value in task.values if isinstance(value, Part)})
    kernel = CpuKernel(
        "",
        task,
        dict.fromkeys(lanes, HELD_LANES),
        "",
        in_lanes=frozenset(lanes),
        cycles=cycles.cycles(task, lanes),
    )
    own = replace(context, role="bounds")
    return context.planner.best_of({"": only(own.in_role(kernel))}, "bounds", own)


def _contiguous_first(extreme: Expr) -> Expr:
    """The loop that memory runs along takes the lanes. As the outermost, it merges them only once."""
    assert isinstance(extreme, Part)
    name, loops = extreme.fold.reduction, list[Var]()
    term: Expr = extreme
    while isinstance(term, Part) and term.fold.reduction == name and term.fold.is_total:
        loops.append(term.fold.var)
        term = term.fold.operands[0]
    strides = [access.strides_of(load, roughly=True) for load in access.loads_in(ir.walk([term]))]
    first = min(loops, key=lambda x: min((abs(each[x]) for each in strides if x in each), default=math.inf))
    loops.sort(key=lambda each: each is not first)
    renamed: dict[Expr, Var] = {x: ir.var(level, 0, x.extent, x.dtype) for level, x in enumerate(loops, 1)}
    (term,) = ir.replace([term], renamed)
    for over in reversed(renamed.values()):
        term = ir.reduced(name, over, term)
    return term
