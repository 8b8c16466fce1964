"""Moves a scan into the tasks that reduce it over a short axis, as a state space model sums its states.

    tmp[t, d, n] = scan_t(...)
    out[t, d] = sum_n(tmp[t, d, n] * c[t, n])    becomes    out[t, d] = sum_n(scan_t(...) * c[t, n])

The short axis becomes an axis of the task, which a tile holds whole, and the table is never stored.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from .. import ir
from ..analysis import access, affine
from ..ir import Expr, Fold, Var
from ..ir.program import Program
from ..ir.tasks import Task
from . import temporaries

MAX_REDUCED = 256


def without_tables(program: Program) -> Program:
    """A table that some reader needs is kept for all, since to read it is quicker than to scan again."""
    tables, tasks = program.strip_tables, list(program.tasks)
    # Candidates may be made in strips too, which would cut the scan.
    cut = tables.union(*(task.reads() for task in tasks if task.selection is not None))
    for filler in program.tasks:
        own = filler.writes()
        if not own <= tables or filler.reads() & cut or not _only_scans(filler):
            continue
        readers = {k: task for k, task in enumerate(tasks) if task.reads() & own}
        if any((task.reads() | task.writes()) & (cut - own) for task in readers.values()):
            continue
        scanning = {k: new for k, task in readers.items() if (new := _scanning(task, filler))}
        if len(scanning) == len(readers):
            tasks = [scanning.get(k, task) for k, task in enumerate(tasks) if task is not filler]
            tables -= own
    return replace(program, tasks=tuple(tasks), strip_tables=tables)


def _only_scans(task: Task) -> bool:
    folds = task.folds()
    is_free = all(fold.running and not fold.in_sequence for fold in folds)
    return is_free and len({fold.var for fold in folds}) == 1 and {*task.axes} <= {*task.targets[0].args}


def _scanning(reader: Task, filler: Task) -> Task | None:
    stored = {target.buffer: value for target, value in zip(filler.targets, filler.values, strict=True)}
    loads, folds = [x for x in access.loads_in(reader.nodes()) if x.buffer in stored], reader.folds()
    if reader.action != "store" or len({x.args for x in loads}) > 1 or len({x.var for x in folds}) != 1:
        return None
    short, along = folds[0].var, filler.folds()[0].var
    is_plain = all(fold.is_total for fold in folds) and not short.order
    if not is_plain or short.extent > MAX_REDUCED or short not in loads[0].free:
        return None
    places = {axis: loads[0].args[filler.targets[0].args.index(axis)] for axis in filler.axes}
    time = places.pop(along)
    over = next((x for x in reader.axes if affine.steps(time) in ({x: 1}, {x: -1})), None)
    if over is None or over.extent != along.extent or any(over in at.free for at in places.values()):
        return None
    scanned = dict(zip(stored, _renamed(filler.values, places | {along: over}), strict=True))
    # A flip is its own inverse, so a reader that walks from the end meets the scan's steps in order.
    changes: dict[Expr, Expr] = {over: time, **{load: scanned[load.buffer] for load in loads}}
    axis = temporaries.new_axis(reader.axes, short.extent, short.dtype)
    targets = access.loads_in(ir.replace(reader.targets, changes))
    values = _renamed(ir.replace(reader.values, changes), {short: axis})
    return replace(reader, axes=(*reader.axes, axis), targets=tuple(targets), values=tuple(values))


def _renamed(roots: Sequence[Expr], names: Mapping[Var, Expr]) -> list[Expr]:
    """Also where a fold over a whole axis binds the variable."""

    def rename(old: Expr, node: Expr) -> Expr:
        if not isinstance(node, Fold):
            return names.get(old, node) if isinstance(old, Var) else node
        over = names.get(node.var, node.var)
        assert isinstance(over, Var)
        return ir.fold(node.reduction, over, node.operands, running=node.running)

    return ir.transform(roots, rename)
