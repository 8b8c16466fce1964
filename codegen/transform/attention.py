"""Makes a task of each pass of attention over its pairs. `analysis/attention.py` says what such a task is.

Each loop over scores first becomes a task that stores its result. A softmax's sum then takes in its
logsumexp, loops over the same scores are joined, and so are the maps that read their results.

These rewrites look only through conversions that keep values, or that round weights to the product's own
halves.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from .. import ir
from ..analysis import access, attention, dots
from ..analysis.attention import MAX_WIDTH, factors_of
from ..ir import Buffer, Expr, Fold, Load, Order, Part, Var
from ..ir.formula import SHORT_AXIS
from ..ir.program import Program
from ..ir.reductions import DOTS, has_shift
from ..ir.tasks import Task, dense_buffer
from ..lower import rewrites
from . import digits, online, ordering, tables, temporaries

# The columns of all the products in a task, each of which takes a register for every few rows.
MAX_JOINED_COLUMNS = 256

Accepts = Callable[[Task], bool]


def joined(program: Program, accepts: Accepts) -> Program:
    """`accepts` tells whether the backend has a kernel for a task."""
    data = sum(tables.elements_of(each) for each in (*program.inputs, *program.outputs))
    tasks: list[Task] = []
    pieces: dict[Task, None] = {}
    for task in map(_normalised, program.tasks):
        own, readers = _taken_apart(task, lambda x: tables.elements(x.axes) <= data and accepts(x))
        pieces |= dict.fromkeys(own)
        tasks += [*own, *readers]
    if not any(attention.of(each).products for each in pieces):
        return program
    tasks = online.joined(tasks, lambda task, _: task if task.rows else None)
    tasks = _with_shared_scores(tasks, accepts)
    for task in [each for each in tasks if each.rows]:
        tasks = _with_readers(tasks, task, program.outputs)
    return replace(program, tasks=tuple(tasks))


def _taken_apart(task: Task, accepts: Accepts) -> tuple[list[Task], list[Task]]:
    """A task for each loop that is attention, and those that finish the task from their results."""
    if not _has_nests(task):
        return [], [task]

    def attempt(form: Task, is_lone: bool) -> tuple[list[Task], list[Task]]:
        pieces, results = list[Task](), dict[Expr, Expr]()
        for fold in dots.folds_under(form.values):
            if (found := _piece(fold, form.axes, is_lone)) and accepts(found[0]):
                pieces.append(found[0])
                results[ir.part(fold, 0)] = found[1]
        stores = zip(form.targets, ir.replace(form.values, results), strict=True)
        return pieces, [replace(form, targets=(target,), values=(value,)) for target, value in stores]

    # Batches are better apart, as heads that share their keys are, and rows are better whole.
    attempts = (attempt(form, False) for form in dict.fromkeys([digits.unmerged(task), task]))
    best = max(attempts, key=lambda found: sum(each.rows.extent for each in found[0] if each.rows))
    best = best if best[0] else attempt(task, True)
    return best if best[0] else ([], [task])


def _has_nests(task: Task) -> bool:
    is_plain = task.action == "store" and not task.stays_alone and not ir.scans_in(task.nodes())
    return is_plain and any(fold.var.level > 1 for fold in task.folds())


def _normalised(task: Task) -> Task:
    """A score of float32 is a plain dot, and so is one that is just short enough to be unrolled."""

    def plain(fold: Fold) -> Sequence[Expr] | None:
        is_short = fold.reduction == "sum" and fold.var.extent == SHORT_AXIS and fold.is_total
        is_short = is_short and ir.is_op(fold.operands[0], "mul") and dots.has_sides(fold)
        is_short = is_short and not dots.folds_under(fold.operands) and fold.dtype.is_floating_point
        is_plain = fold.reduction == "quick_dot" or is_short
        return ir.parts(ir.fold("dot", fold.var, fold.operands, fold.span)) if is_plain else None

    return rewrites.unroll_short_folds(task.regrouped(plain), fuse=True) if _has_nests(task) else task


def _unnested(fold: Fold) -> tuple[list[Var], list[Expr], Fold] | None:
    """The variables of the sums around the innermost loop that holds dots, and the factors between them."""
    variables, factors = list[Var](), list[Expr]()
    while fold.is_total and fold.reduction in ("sum", *DOTS) and not fold.var.order:
        own = factors_of(fold.operands[0])
        nests = [x for x in own if isinstance(x, Part) and dots.folds_under(x.fold.operands)]
        if fold.reduction != "sum" or not nests:
            return variables, factors, fold
        own.remove(nests[0])
        variables, factors, fold = [*variables, fold.var], [*factors, *own], nests[0].fold
    return None


def _piece(fold: Fold, axes: Sequence[Var], is_lone: bool) -> tuple[Task, Expr] | None:
    """The task that stores the loop's result, and what then stands for the fold's.

    A query that `is_lone` has no axis of rows, and gets one.
    """
    if (found := _unnested(fold)) is None or dots.folds_under(found[1]):
        return None
    summed, factors, inner = found
    term, scores = inner.operands[0], dots.folds_under(inner.operands)
    if not scores or not all(map(_is_score, scores)):
        return None
    # A plain sum may have its loops in any order, and a batch may be the innermost.
    orders = [inner.var, *summed] if inner.reduction == "sum" else [inner.var]
    sides = [(rows, terms) for terms in orders if (rows := _rows(scores, terms, fold.free))]
    if is_lone and inner.reduction == "half_dot" and all(_is_streamed(x, inner.var) for x in scores):
        axes = [*axes, temporaries.new_axis(axes, 1, inner.var.dtype)]
        sides = [(axes[-1], inner.var)]
    if (pair := max(sides, key=lambda pair: pair[1].extent, default=None)) is None:
        return None
    (rows, terms), summed = pair, [x for x in (*summed, inner.var) if x is not pair[1]]
    outside = [x for x in factors if x.free <= fold.free and inner.reduction != "sum"]
    name, inside = inner.reduction, [x for x in factors if x not in outside]
    if name == "sum":
        term = ir.chained("mul", [*inside, term])
        if product := _with_few_columns(term, rows, terms, fold.free):
            name, term = "dot", product
    elif not inside and (product := _weight_by_table(inner, rows)):
        term = product
    else:
        return None
    groups = summed[-1] if summed and name != "sum" else None
    kept = [*(x for x in axes if x in fold.free or x is rows), *(x for x in summed if x is not groups)]
    kept.sort(key=lambda x: 1 if x is rows else 2 * (name != "sum" and x not in term.args[0].free))
    own = [ir.var(0, position, x.extent, x.dtype) for position, x in enumerate(kept)]
    loops = {x: ir.var(k, 0, x.extent, x.dtype) for k, x in enumerate(filter(None, (groups, terms)), 1)}
    (value,) = tables.moved([term], dict(zip(kept, own, strict=True)) | loops)
    for variable in reversed(loops):
        value = ir.reduced(name if variable is terms else "sum", loops[variable], value)
    buffer = dense_buffer("tmp", [x.extent for x in own if x.extent > 1], value.dtype)
    target = ir.load(buffer, [x for x in own if x.extent > 1])
    task = Task(tuple(own), (target,), (value,), stays_alone=True, rows=own[kept.index(rows)])
    task = digits.with_plain_digits(task)
    if name != "sum" and not attention.of(task).products:
        return None
    result: Expr = ir.load(buffer, [x for x in kept if x.extent > 1])
    for variable in reversed([x for x in summed if x is not groups]):
        result = ir.reduced("sum", variable, result)
    return task, ir.chained("mul", [*outside, *tables.moved([result], {})])


def _is_score(fold: Fold) -> bool:
    """A float32 one that is compared must have the bits of a direct sum."""
    is_dot = (
        fold.reduction in DOTS and fold.is_total and all(fold.var in x.free for x in dots.operands_of(fold))
    )
    is_free = fold.var.order is not Order.FIXED or fold.reduction == "half_dot"
    return is_dot and is_free and fold.var.extent <= MAX_WIDTH and not dots.folds_under(fold.operands)


def _is_streamed(score: Fold, terms: Var) -> bool:
    return sum(terms in each.free for each in dots.operands_of(score)) == 1


def _rows(scores: Sequence[Fold], terms: Var, candidates: frozenset[Var]) -> Var | None:
    """The longest variable that every score has on the other side than the terms."""
    for score in scores:
        streamed, held = dots.oriented(score, terms)
        candidates &= held.free - streamed.free if _is_streamed(score, terms) else frozenset()
    return max(reversed(ir.ordered(candidates)), key=lambda each: each.extent, default=None)


def _weight_by_table(dot: Fold, rows: Var) -> Expr | None:
    """Its term, where the table is as plain as it can be. So it may be the operand of a score too."""
    weight, table = sorted(dots.operands_of(dot), key=lambda each: not dots.folds_under([each]))
    columns = table.free - weight.free
    if rows in table.free or dots.folds_under([table]) or len(columns) != 1:
        return None
    own = factors_of(table)
    weight = ir.chained("mul", [weight, *(x for x in own if not columns <= x.free)])
    table = ir.chained("mul", [x for x in own if columns <= x.free])
    return weight * table if tables.elements(columns) <= MAX_WIDTH else None


def _with_few_columns(term: Expr, rows: Var, terms: Var, axes: frozenset[Var]) -> Expr | None:
    """A weight times a table too narrow for a dot of its own, whose columns would each repeat the scores."""
    own = factors_of(term)
    columns = term.free.difference(*(x.free for x in own if rows in x.free or dots.folds_under([x])))
    if len(columns) != 1 or not columns <= axes or tables.elements(columns) > MAX_WIDTH:
        return None
    weight, table = (
        ir.chained("mul", [x for x in own if (columns <= x.free) is has]) for has in (False, True)
    )
    return weight * table if terms in table.free and term.dtype.is_floating_point else None


def _with_shared_scores(tasks: list[Task], accepts: Accepts) -> list[Task]:
    """As the gradients to keys and values have. A sum with no columns that finds no product stays alone."""
    while True:
        for first, second in itertools.combinations([each for each in tasks if each.rows], 2):
            both = not second.needs(first) and _side_by_side(first, second)
            if both and accepts(both) and ordering.can_join(tasks, first, second):
                tasks = ordering.with_joined(tasks, [first, second], both)
                break
        else:
            return tasks


def _side_by_side(first: Task, second: Task) -> Task | None:
    ours, theirs = attention.of(first), attention.of(second)
    columns = [[each.columns for each in side.products] for side in (ours, theirs)]
    shifts = sum(map(has_shift, (*ours.folds, *theirs.folds)))
    width = sum(x.extent for x in itertools.chain(*columns))
    if width > MAX_JOINED_COLUMNS or shifts > 1 or ours.groups is not theirs.groups:
        return None
    shared = [{*task.axes}.difference(own) for task, own in zip((first, second), columns, strict=True)]
    for own, other in itertools.product(ours.scores, theirs.scores):
        found = tables.bindings(other, own) or {}
        names = {axis: found.get(axis) for axis in shared[1]}
        is_onto = {*names.values()} == shared[0] and len(names) == len(shared[0])
        if is_onto and found.get(theirs.terms) is ours.terms and found.get(theirs.rows) is ours.rows:
            break
    else:
        return None
    start = 1 + max(axis.position for axis in first.axes)
    added = {x: ir.var(0, position, x.extent, x.dtype) for position, x in enumerate(columns[1], start)}
    places = {axis: found[axis] for axis in shared[1]} | added
    targets = access.loads_in(tables.moved(second.targets, places))
    values = (*first.values, *tables.moved(second.values, places))
    return replace(
        first, axes=(*first.axes, *added.values()), targets=(*first.targets, *targets), values=values
    )


def _with_readers(tasks: list[Task], task: Task, outputs: Collection[Buffer]) -> list[Task]:
    for reader in list(tasks):
        is_map = reader.action == "store" and not reader.folds() and reader.needs(task)
        if not is_map or not ordering.can_join(tasks, task, reader):
            continue
        if both := _finishing(task, reader) or _finishing(task, digits.unmerged(reader)):
            tasks, task = ordering.with_joined(tasks, [task, reader], both), both
    return ordering.without_unread(tasks, task, outputs)


def _finishing(task: Task, reader: Task) -> Task | None:
    """The task with the reader's stores, if that reads each result in its own place."""
    stored = {x.buffer: (x, value) for x, value in zip(task.targets, task.values, strict=True)}
    loads = [x for x in access.loads_in(ir.walk(reader.values)) if x.buffer in stored]
    widest = max(loads, key=lambda load: len(load.free))
    places = dict(zip(widest.args, stored[widest.buffer][0].args, strict=True))
    names = {x: at for x, at in places.items() if isinstance(x, Var)}
    if names.keys() != {*reader.axes} or tables.elements(reader.axes) != tables.elements_of(widest.buffer):
        return None
    if any(tables.moved([load], names)[0] is not stored[load.buffer][0] for load in loads):
        return None
    moved = tables.moved([*reader.targets, *reader.values], names)
    targets: Sequence[Load] = access.loads_in(moved[: len(reader.targets)])
    values = ir.replace(moved[len(targets) :], dict(stored.values()))
    return replace(task, targets=(*task.targets, *targets), values=(*task.values, *values))
