"""Tables of extremes by tile, for `transform/masks.py`. A program reads one tile of each operand."""

from __future__ import annotations

import math

from ... import ir
from ...analysis import access
from ...ir import Expr, Part, Var
from ...ir.kernels import CpuKernel
from ...ir.tasks import Task
from ..config import Candidate, Config
from ..planner import ROLES, Answers, Context
from . import cycles
from .lanes import HELD_LANES


def schedule(task: Task, context: Context) -> Answers:
    if not task.bounds_tiles or not all(isinstance(value, Part) for value in task.values):
        return
    task = task.computing(list(map(_contiguous_first, task.values)))
    lanes = ir.ordered({value.fold.var for value in task.values if isinstance(value, Part)})
    blocks, cost = dict.fromkeys(lanes, HELD_LANES), cycles.cycles(task, lanes)
    kernel = CpuKernel("bounds", task, blocks, ROLES["bounds"], in_lanes=frozenset(lanes), cycles=cost)
    yield Candidate(Config.of("bounds", kernel), cycles.seconds(kernel), lambda: [kernel], binds=True)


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
