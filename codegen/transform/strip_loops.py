"""Runs the tasks around large tables in loops over strips, so that only a strip of each exists at a time.

A loop cuts one or two variables of a task that reads such tables, and so the tables and all that fills them.
Every later task that can be cut alike joins it, and a table is computed again only for another loop. Where a
cut runs through a reduction, the state is kept in memory from strip to strip.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from .. import ir
from ..analysis import access, dots, loops
from ..ir import Buffer, Expr, Fold, Load, Part, Var
from ..ir.kernels import Kernel, Strips
from ..ir.reductions import DOTS
from ..ir.sizes import ceil_div, dense_strides, round_up
from ..ir.tasks import Task, size_in_bytes
from . import narrowing, split, temporaries

# Strips of a multiple of so many rows fill whole tiles, or at least stay aligned.
ROUND_ROWS = (256, 16, 1)
# Thinner strips read the other operand of a product too often.
MIN_ROWS = 128
# A launch takes as long as moving so many bytes.
LAUNCH_BYTES = 2**23
# A float32 state takes so many strips.
MAX_FLOAT32_STRIPS = 64
# Offsets within a strip have 32 bits.
MAX_ELEMENTS = 2**30
MAX_COPIES = 256

# For each variable that a loop cuts: a task's own, and a buffer's axis. None where it has none.
Cut = tuple[Var | None, ...]
Axes = tuple[int | None, ...]
# It gets tasks that run in turn, and the bytes of their strips, which are 0 outside a loop.
Schedule = Callable[[Sequence[Task], int], Iterable[Kernel]]


class Room(NamedTuple):
    # The bytes that a loop's tables should take, and the most that all its temporaries may.
    wanted: int
    most: int
    has_float64: bool


class NoCut(Exception):
    """Some task needs more of a table at once than there is room for."""


def scheduled(tasks: Sequence[Task], tables: Set[Buffer], room: Room, schedule: Schedule) -> list[Kernel]:
    """One task fills each table, at the plain place of its axes. The other buffers exist whole."""
    fillers = {table: task for task in tasks for table in task.writes() & tables}
    pending = [task for task in tasks if tables.isdisjoint(task.writes())]
    sources: dict[Buffer, set[Buffer]] = {}

    def needs(task: Task) -> set[Buffer]:
        return set[Buffer]().union(*(sources.get(each, {each}) for each in task.reads()))

    for table, filler in fillers.items():
        sources[table] = needs(filler)
    needed = {id(task): needs(task) | task.writes() for task in pending}
    kernels: list[Kernel] = []
    while pending:
        ready, waiting, unwritten = [], [], set[Buffer]()
        for task in pending:
            if tables.isdisjoint(task.reads()) and unwritten.isdisjoint(needed[id(task)]):
                ready.append(task)
            else:
                waiting.append(task)
                unwritten |= task.writes()
        kernels += schedule(ready, 0)
        pending = waiting
        if waiting:
            loop = _best_loop(waiting, fillers, room)
            kernels += _kernels(loop, room, schedule)
            pending = [task for task in waiting if id(task) not in loop.results]
    return kernels


def _variables(task: Task, tables: Mapping[Buffer, Task]) -> list[Var]:
    """Those along which it can be cut."""
    indices = {at for load in access.loads_in(task.nodes()) if load.buffer in tables for at in load.args}
    return [x for x in ir.ordered(at for at in indices if isinstance(at, Var)) if loops.can_cut(task, x)]


def _axes(place: Load, cut: Cut) -> Axes:
    return tuple(place.args.index(each) if each in place.args else None for each in cut)


class _Loop:
    def __init__(
        self, extents: Sequence[int], pending: Sequence[Task], fillers: Mapping[Buffer, Task]
    ) -> None:
        self.extents, self._fillers = tuple(extents), fillers
        self._writers = {buffer: task for task in pending for buffer in task.writes()}
        self.members: list[tuple[Task, Cut]] = []
        # The `id` of each task that it takes care of, and along which axes that one's buffers are finished.
        self.results: set[int] = set()
        self._finished: dict[Buffer, Axes] = {}
        # Each way of cutting a table has a copy of it.
        self._copies: dict[tuple[Buffer, Cut], Buffer] = {}
        self.tables: dict[Buffer, Axes] = {}
        self.shared = 0

    def joined_by(self, task: Task, cut: Cut) -> _Loop | None:
        loop = copy.copy(self)
        vars(loop).update((name, x.copy()) for name, x in vars(self).items() if name in _GROWING)
        try:
            loop._add_result(task, cut)
        except NoCut:
            return None
        return loop

    def _add_result(self, task: Task, cut: Cut) -> None:
        self.results.add(id(task))
        self._add(task, cut)
        if task.action == "store" or task.selection is not None:
            self._finished |= {target.buffer: _axes(target, cut) for target in task.targets}

    def _add(self, task: Task, cut: Cut) -> None:
        def own(_: Expr, node: Expr) -> Expr:
            if isinstance(node, Load) and node.buffer in self._fillers:
                return ir.load(self._copy(node, cut), node.args)
            if isinstance(node, Load) and node.buffer in self._writers and node.buffer not in task.writes():
                self._finish(node, _axes(node, cut))
            return node

        self.members.append((task.transformed_with_targets(own), cut))

    def _cut_of(self, writer: Task, table: Buffer, axes: Axes) -> Cut:
        (place,) = {target.args for target in writer.targets if target.buffer is table} or [()]
        places = (None if axis is None else place[axis] for axis in axes)
        return tuple(x if isinstance(x, Var) and loops.can_cut(writer, x) else None for x in places)

    def _copy(self, place: Load, cut: Cut) -> Buffer:
        filler, axes = self._fillers[place.buffer], _axes(place, cut)
        own = self._cut_of(filler, place.buffer, axes)
        if (place.buffer, own) in self._copies:
            self.shared += any(own)
        elif len(self._copies) > MAX_COPIES:
            raise NoCut
        else:
            targets = [ir.load(replace(x.buffer), x.args) for x in filler.targets]
            self._add(replace(filler, targets=tuple(targets)), own)
            self._copies |= {(x.buffer, own): y.buffer for x, y in zip(filler.targets, targets, strict=True)}
            self.tables |= {target.buffer: _axes(target, own) for target in targets}
        return self._copies[place.buffer, own]

    def _finish(self, place: Load, axes: Axes) -> None:
        """A strip may read what the loop writes, if that is the same strip of it."""
        writer = self._writers[place.buffer]
        if (
            id(writer) not in self.results
            and None not in axes
            and len(writer.writes()) == len(writer.targets)
        ):
            cut = self._cut_of(writer, place.buffer, axes)
            if tuple(each and each.extent for each in cut) == self.extents:
                self._add_result(writer, cut)
        if None in axes or self._finished.get(place.buffer) != axes:
            raise NoCut

    def strip_bytes(self, lengths: Sequence[int]) -> float:
        strips = [_narrow(table, axes, lengths) for table, axes in self.tables.items()]
        return (
            sum(map(size_in_bytes, strips))
            if all(math.prod(x.shape) <= MAX_ELEMENTS for x in strips)
            else math.inf
        )

    def is_batch(self, position: int) -> bool:
        """Whether a cut along that variable makes no product read an operand again."""
        found = [(cut[position], dot) for task, cut in self.members for dot in dots.dots_in(task.nodes())]
        return bool(found) and all(over in x.free for over, dot in found for x in dots.operands_of(dot))

    def lengths(self, room: float) -> list[int]:
        """Of the strips that fit. Batches are cut first, and the rest to be as square as they can be."""
        lengths = list(self.extents)
        batches = [k for k in range(len(lengths)) if self.is_batch(k)]
        while self.strip_bytes(lengths) > room and max(lengths) > 1:
            k = next((k for k in batches if lengths[k] > 1), lengths.index(max(lengths)))
            lengths[k] = lengths[k] * 7 // 8
        return list(map(_even, self.extents, lengths))

    def traffic(self, lengths: Sequence[int]) -> float:
        """About how many bytes all its strips move."""
        total = 0.0
        for task, cut in self.members:
            total += LAUNCH_BYTES
            for place in access.loads_in(task.nodes()):
                shares = (n / x.extent for x, n in zip(cut, lengths, strict=True) if x in place.free)
                is_carried = place in task.targets and any(x and x not in task.axes for x in cut)
                total += size_in_bytes(place.buffer) * math.prod(shares) * (8 if is_carried else 1)
        return total * math.prod(map(ceil_div, self.extents, lengths))


_GROWING = ("members", "results", "_finished", "_copies", "tables")


def _even(extent: int, longest: int) -> int:
    """A length that leaves no last strip of another, if there is one, since that needs kernels of its own."""
    if longest >= extent:
        return extent
    multiple = next(each for each in ROUND_ROWS if 4 * each <= longest or each == 1)
    count = ceil_div(extent, longest // multiple * multiple)
    exact = (
        extent // n for n in range(count, min(count * 3 // 2, count + 64) + 1) if extent % (n * multiple) == 0
    )
    return next(exact, round_up(ceil_div(extent, count), multiple))


def _narrow(table: Buffer, axes: Axes, lengths: Sequence[int]) -> Buffer:
    sizes = dict(zip(axes, lengths, strict=True))
    shape = tuple(sizes.get(axis, size) for axis, size in enumerate(table.shape))
    return replace(table, shape=shape, strides=dense_strides(shape))


def _best_loop(pending: Sequence[Task], fillers: Mapping[Buffer, Task], room: Room) -> _Loop:
    """For the first task. It serves the most others, and then moves the fewest bytes."""
    variables, found = _variables(pending[0], fillers), []
    for count in (1, 2):
        for cut in itertools.combinations(variables, count):
            loop = _Loop([each.extent for each in cut], pending, fillers).joined_by(pending[0], cut)
            if loop is not None and loop.strip_bytes([1] * count) <= room.most:
                found.append(_with_others(loop, pending, fillers, room))
        fitting = [x for x in found if x.strip_bytes([1] * len(x.extents)) <= room.wanted]
        # A batch that is too large alone may be worth cutting together with the rows.
        has_large_batch = len(fitting) < len(variables) > 2
        is_wide = any(x.lengths(room.wanted)[0] >= min(MIN_ROWS, x.extents[0] // 8) for x in fitting)
        if is_wide and not has_large_batch:
            break
    if not found:
        raise NoCut
    return min(found, key=lambda loop: loop.traffic(loop.lengths(room.wanted)) / len(loop.results) ** 2)


def _with_others(loop: _Loop, pending: Sequence[Task], fillers: Mapping[Buffer, Task], room: Room) -> _Loop:
    least = [1] * len(loop.extents)
    for task in pending:
        variables = [] if id(task) in loop.results else _variables(task, fillers)
        cuts = itertools.product(*([x for x in variables if x.extent == n] for n in loop.extents))
        larger = (loop.joined_by(task, cut) for cut in cuts if len({*cut}) == len(cut))
        sharing = [x for x in larger if x and x.shared > loop.shared and x.strip_bytes(least) <= room.most]
        loop = min(sharing, key=lambda each: each.strip_bytes(least), default=loop)
    return loop


def _kernels(loop: _Loop, room: Room, schedule: Schedule) -> list[Kernel]:
    """Schedules add temporaries of their own, such as packed strips, which then leave less for the tables."""
    lengths = loop.lengths(room.wanted)
    kernels, taken = _with_lengths(loop, lengths, room.has_float64, schedule)
    if (
        taken > room.most
        and (shorter := loop.lengths(loop.strip_bytes(lengths) * room.wanted / taken)) != lengths
    ):
        kernels, _ = _with_lengths(loop, shorter, room.has_float64, schedule)
    return kernels


def _with_lengths(
    loop: _Loop, lengths: Sequence[int], has_float64: bool, schedule: Schedule
) -> tuple[list[Kernel], int]:
    """The loop's kernels, and the bytes of the temporaries that change from strip to strip."""
    count = math.prod(map(ceil_div, loop.extents, lengths))
    tables, members, before, after = dict(loop.tables), [], [], []
    for task, cut in loop.members:
        if folds := list(dict.fromkeys(fold for x in cut if x for fold in loops.folds_over(task, x))):
            axes = [axis for axis in task.axes if axis in cut or any(axis in fold.free for fold in folds)]
            partials = split.Partials.apart((fold, ir.parts(fold), axes) for fold in folds)
            first, merge, results = partials.accumulated(axes, has_float64 and count > MAX_FLOAT32_STRIPS)
            if all(_can_add_in_place(fold, task) for fold in folds):
                members.append((merge.replacing(dict(partials.stores.items())), cut))
            else:
                tables |= {place.buffer: _axes(place, cut) for place in partials.stores}
                members += [(temporaries.storing(axes, partials.stores), cut), (merge, cut)]
            before.append(first)
            after.append(task.replacing(results))
        else:
            members.append((task, cut))
    kernels, taken = list(schedule(before, 0)), 0
    whole = {buffer for task, _ in members for buffer in task.writes()} - tables.keys()
    whole = whole.union(*(kernel.task.writes() for kernel in kernels))  # in the layouts that they were given
    dtype = next(each.dtype for _, cut in members for each in cut if each)
    offsets = tuple(ir.size(0, "first_row", dtype, position) for position in range(len(lengths)))
    for stretches in itertools.product(*map(_stretches, loop.extents, lengths)):
        own, starts = zip(*stretches, strict=True)
        strips = {table: (_narrow(table, axes, own), axes) for table, axes in tables.items()}
        tasks = [_narrowed(task, cut, own, offsets, strips) for task, cut in members]
        own_kernels = schedule(tasks, int(loop.strip_bytes(own)))
        repeated = narrowing.repeated(own_kernels, Strips(offsets, tuple(itertools.product(*starts))), whole)
        written = {buffer for kernel in repeated if kernel.strips for buffer in kernel.task.writes()}
        kernels, taken = kernels + repeated, max(taken, sum(map(size_in_bytes, written - whole)))
    return [*kernels, *schedule(after, 0)], taken


def _can_add_in_place(fold: Fold, task: Task) -> bool:
    """A quick dot may be run twice."""
    return fold.reduction in DOTS and all(each.reduction != "quick_dot" for each in task.folds())


def _stretches(extent: int, length: int) -> Iterator[tuple[int, Sequence[int]]]:
    """The lengths of its strips, each with where those start."""
    yield length, range(0, extent - length + 1, length)
    if rest := extent % length:
        yield rest, [extent - rest]


def _narrowed(
    task: Task,
    cut: Cut,
    lengths: Sequence[int],
    offsets: Sequence[ir.Size],
    strips: Mapping[Buffer, tuple[Buffer, Axes]],
) -> Task:
    own = [x and ir.var(x.level, x.position, n, x.dtype) for x, n in zip(cut, lengths, strict=True)]
    moves = {x: (new, offset) for x, new, offset in zip(cut, own, offsets, strict=True) if x and new}

    def rule(old: Expr, node: Expr) -> Expr:
        if isinstance(old, Var) and old in moves:
            return ir.apply("add", *moves[old])
        if isinstance(old, Load) and old.buffer in strips:
            strip, axes = strips[old.buffer]
            within = dict(zip(axes, own, strict=True))
            return ir.load(strip, (within.get(axis) or at for axis, at in enumerate(node.args)))
        if isinstance(old, Fold) and isinstance(node, Fold) and old.var in moves:
            over = moves[old.var][0]
            start, stop, step = ir.replace(node.span, {ir.length(old.var): ir.length(over)})
            state = (node.operands[0], over) if old.operands[1:] == (old.var,) else node.operands
            return ir.fold(old.reduction, over, state, (start, stop, step))
        if (
            isinstance(old, Part)
            and old.fold.var in moves
            and old.fold.operands[old.position] is old.fold.var
        ):
            is_tie = ir.apply("lt", node, 0)
            return ir.apply("where", is_tie, node, node + moves[old.fold.var][1]) if old.position else node
        return node

    axes = tuple(moves[axis][0] if axis in moves else axis for axis in task.axes)
    return replace(task.transformed_with_targets(rule), axes=axes)
