"""Stores or recomputes: a table stays only if computing it where it is read would cost more."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence, Set

from .. import ir
from ..analysis import access, dots, loops
from ..ir import Buffer, Fold, Load, Var
from ..ir.formula import SHORT_AXIS
from ..ir.reductions import DOTS
from ..ir.sizes import ceil_div
from ..ir.tasks import Task, size_in_bytes
from ..transform.columns import MAX_COLUMNS
from ..transform.tables import elements, put_back
from . import costs

# In plain instructions, which on a CPU and a GPU alike take about a sixth of a byte's time.
BYTE = 6
_UNITS = {"plain": 1, "special": 8, "float64": 2, "tensor": 1 / 10, "unused": 0}
# The tensor cores compute an operand once for so many columns.
DOT_COLUMNS = 128
# The estimates leave out what strips cost.
MARGIN = 1.1


def worth_storing(
    tasks: Sequence[Task],
    tables: Set[Buffer],
    small_bytes: int,
    launch: float,
    fuses_dots: bool,
    seconds: Callable[[Task], float],
) -> list[Task]:
    """`launch` is what one more kernel costs. Without `fuses_dots`, a dot takes and gives stored values.

    Counting instructions settles most tables. A loop may suit no tile of its reader, which `seconds` tells.
    """
    kept = dict(enumerate(tasks))
    reads = {position: task.reads() for position, task in kept.items()}
    written = set[Buffer]().union(*(task.writes() for task in tasks))
    for position in (position for position, task in enumerate(tasks) if task.writes() <= tables):
        filler = kept[position]
        own = filler.writes()
        readers = {at: kept[at] for at in kept if not own.isdisjoint(reads[at])}
        uses = {use for reader in readers.values() for use in _uses(reader, own, fuses_dots)}
        evaluations = sum(repeats for _, repeats in uses)
        stored_bytes = sum(map(size_in_bytes, own))
        if (evaluations - 1) * _work(filler) > BYTE * stored_bytes * (1 + len(uses)) + launch:
            continue
        # It would wait for all that its reader needs, and so miss the loop that makes its tables.
        is_in_strips = any(size_in_bytes(x) > small_bytes for x in reads[position] & tables)
        waits = any((reads[at] & written) - own for at in readers)
        if is_in_strips and stored_bytes <= small_bytes and waits:
            continue
        fused = {at: put_back(filler, reader) for at, reader in readers.items()}
        if not all(_is_legal(filler, readers[at], fused[at], fuses_dots) for at in readers):
            continue
        apart = [filler, *readers.values()]
        is_beside_dots = any(dots.dots_in(x.nodes()) for x in readers.values())
        is_doubtful = filler.folds() or is_beside_dots
        if is_doubtful and sum(map(seconds, fused.values())) > MARGIN * sum(map(seconds, apart)):
            continue
        del kept[position]
        kept |= fused
        reads |= {at: task.reads() for at, task in fused.items()}
    return list(kept.values())


def _work(task: Task) -> float:
    profile = costs.profile_of(task)
    read_bytes = profile.memory_bytes - sum(map(size_in_bytes, task.writes()))
    counts = ((variables, *each) for variables, own in profile.instructions.items() for each in own.items())
    return BYTE * read_bytes + sum(elements(variables) * _UNITS[unit] * n for variables, unit, n in counts)


def _uses(reader: Task, tables: Set[Buffer], fuses_dots: bool) -> Iterator[tuple[object, float]]:
    """Each with how often it evaluates an element. Equal ones come to share a loop."""
    pending: list[tuple[Sequence[ir.Expr], frozenset[Var], Fold | None]]
    pending = [(reader.computed, frozenset(reader.axes), None)]
    for roots, around, fold in pending:  # which grows
        for node in ir.walk(roots, lambda node: () if isinstance(node, Fold) else node.args):
            if isinstance(node, Fold):
                pending.append((node.args, around | {node.var}, node))
            elif not isinstance(node, Load) or node.buffer not in tables:
                continue
            elif fold is None or fold.var not in node.free:
                # A CPU's kernel computes it once for a short axis.
                repeating = [x for x in {*reader.axes} - node.free if fuses_dots or x.extent > SHORT_AXIS]
                yield (id(reader), node.args), elements(repeating)
            elif fold.reduction in DOTS:
                yield (id(reader), node.args), _in_dot(around - node.free, fuses_dots)
            else:
                across = around - node.free
                # A few columns get an accumulator each.
                are_few = elements(across) <= MAX_COLUMNS and all(each.level == 0 for each in across)
                yield (reader.axes, node.args), 1 if are_few else math.inf


def _in_dot(across: frozenset[Var], fuses_dots: bool) -> float:
    if not fuses_dots:
        return math.inf if across else 1
    longest = max((each.extent for each in across), default=1)
    return elements(across) // longest * ceil_div(longest, DOT_COLUMNS)


def _is_legal(filler: Task, reader: Task, fused: Task, fuses_dots: bool) -> bool:
    """Whether some schedule takes the fused task, at its best speed."""
    if not filler.folds():
        return True
    if reader.action != "store" or ir.scans_in(reader.nodes()):
        return False
    outer = loops.outer_loops(fused.values)
    if dots.dots_in(fused.nodes()):
        is_whole = len(outer) == 1 or len(dots.folds_under(fused.values)) == len(fused.folds())
        return fuses_dots and is_whole and dots.sides_of(fused) is not None
    inner = [fold for fold in fused.folds() if fold.var.level > 1]
    loads = ((fold, x) for fold in inner for x in access.loads_in(ir.dependents(fold.operands, fold.var)))
    is_read_per_pair = any(fold.free <= load.free for fold, load in loads)
    if len(outer) != 1 or any(fold.var.level > 2 for fold in inner) or is_read_per_pair:
        return False
    return all(_has_columns(fold, outer[0].var) for fold in inner if fold.var.extent > SHORT_AXIS)


def _has_columns(fold: Fold, columns: Var) -> bool:
    """Whether that variable gives the inner loop a tile, along which some of what it reads is shared."""
    loads = access.loads_in(ir.dependents(fold.operands, fold.var))
    is_shared = any(columns not in load.free and len(load.free) > 1 for load in loads)
    return columns not in fold.free or (is_shared and columns.extent > MAX_COLUMNS) or not _is_product(loads)


def _is_product(loads: Sequence[Load]) -> bool:
    return any(
        min(elements(left.free - right.free), elements(right.free - left.free)) > MAX_COLUMNS
        for left, right in itertools.combinations(loads, 2)
    )
