"""Joins tasks that would repeat each other's work, as the gradients to `y` and `v` of a kernel sum would."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property

from .. import ir
from ..analysis import loops
from ..ir import Apply, Buffer, Expr, Load, Part, Var
from ..ir.formula import SHORT_AXIS
from ..ir.tasks import Task

# A short axis that only one of two tasks has is written out, and each of its values takes an accumulator.
MAX_VALUES = 24
# How far apart tasks may be, and how many ways of pairing their axes are tried. Both bound the search.
MAX_DISTANCE = 32
MAX_PAIRINGS = 8


@dataclass(frozen=True, eq=False)
class _Entry:
    task: Task

    @cached_property
    def reads(self) -> set[Buffer]:
        return self.task.reads()

    @cached_property
    def loop_variables(self) -> set[Var]:
        return {loop.var for loop in _long_loops(self.task)}

    @cached_property
    def stays_alone(self) -> bool:
        can_join = self.task.action in ("store", "add", "max") and not self.task.stays_alone
        return not can_join or bool(ir.scans_in(self.task.nodes()))

    def needs(self, earlier: _Entry) -> bool:
        return not earlier.task.writes().isdisjoint(self.reads | self.task.writes())


def shared(tasks: Sequence[Task], small: Set[Buffer] = frozenset()) -> list[Task]:
    """Maps that fill `small` tables share a launch."""
    done: list[_Entry] = []
    for entry in map(_Entry, apart(tasks)):
        for position in reversed(range(max(len(done) - MAX_DISTANCE, 0), len(done))):
            earlier, between = done[position], done[position + 1 :]
            moves_up = not any(map(entry.needs, between))
            if entry.needs(earlier) or not (moves_up or not any(each.needs(earlier) for each in between)):
                continue
            if joined := _joined(earlier, entry) or _as_one_map(earlier, entry, small):
                del done[position]
                done.insert(position if moves_up else len(done), _Entry(joined))
                break
        else:
            done.append(entry)
    return [entry.task for entry in done]


def apart(tasks: Sequence[Task]) -> list[Task]:
    """Results that have only their shape in common are better off with a schedule each."""
    done = []
    for task in tasks:
        can_split = len(task.values) > 1 and not task.stays_alone and task.action != "compact"
        if can_split and _long_loops(task) and not ir.scans_in(task.nodes()):
            pairs = zip(task.targets, task.values, strict=True)
            done += [replace(task, targets=(target,), values=(value,)) for target, value in pairs]
        else:
            done.append(task)
    return done


def _long_loops(task: Task) -> list[loops.Loop]:
    return [loop for loop in loops.outer_loops(task.values) if loop.var.extent > SHORT_AXIS]


def _pair_work(task: Task) -> set[Expr]:
    """What is computed anew for each step of an outer loop and, if there are several, for each output."""
    body = (node for loop in _long_loops(task) for node in ir.dependents(loop.operands, loop.var))
    used = {axis for loop in _long_loops(task) for operand in loop.operands for axis in operand.free}
    rows = {axis for axis in task.axes if axis.extent > SHORT_AXIS} & used
    return {node for node in body if isinstance(node, Apply | Part | Load) and rows <= node.free}


def _binned(scatter: Task) -> set[Expr]:
    """The floats on pairs from which its places are computed."""
    places = ir.walk([at for target in scatter.targets for at in target.args])
    roots = (x for x in places if x.dtype.is_floating_point and len(x.free) > 1 and x.free <= {*scatter.axes})
    return {x for x in roots if not isinstance(x, Load)}


def _joined(earlier: _Entry, later: _Entry) -> Task | None:
    first, second = earlier.task, later.task
    if first.action != second.action or earlier.stays_alone or later.stays_alone:
        return None
    if first.action != "store":
        # Histograms of other pairs share no work, and each may skip other tiles.
        binned = _binned(first), _binned(second)
        are_apart = all(binned) and binned[0].isdisjoint(binned[1])
        return _side_by_side(first, second) if first.axes == second.axes and not are_apart else None
    if earlier.loop_variables.isdisjoint(later.loop_variables) or earlier.reads.isdisjoint(later.reads):
        return None
    for pairing in itertools.islice(_pairings(first, second), MAX_PAIRINGS):
        ours, theirs = _over(first, {axis: axis for axis in pairing.values()}), _over(second, pairing)
        if not _pair_work(ours).isdisjoint(_pair_work(theirs)):
            return _side_by_side(ours, theirs)
    return _with_long_columns(first, second) or _with_long_columns(second, first)


def _as_one_map(earlier: _Entry, later: _Entry, small: Set[Buffer]) -> Task | None:
    first, second = earlier.task, later.task
    if first.axes != second.axes or not first.writes() | second.writes() <= small:
        return None
    both = _side_by_side(first, second)
    is_worth_it = len(both.values) <= MAX_VALUES and not earlier.reads.isdisjoint(later.reads)
    return both if is_worth_it and not both.folds() else None


def _with_long_columns(wide: Task, narrow: Task) -> Task | None:
    """The narrow task lacks only the last axis, as a gradient to weights does beside one to points."""
    rows = wide.axes[:-1]
    if not rows or wide.axes[-1].extent <= SHORT_AXIS or len(wide.values) > 1:
        return None
    if [axis.extent for axis in rows] != [axis.extent for axis in narrow.axes]:
        return None
    narrow = _over(narrow, dict(zip(narrow.axes, rows, strict=True)))
    loops_of = [loops.outer_loops(task.values) for task in (wide, narrow)]
    if any(len(each) != 1 or each[0].may_be_skipped for each in loops_of):
        return None
    shared = _pair_work(narrow).intersection(wide.nodes())
    is_worth_it = loops_of[0][0].var is loops_of[1][0].var and any(isinstance(node, Part) for node in shared)
    return _side_by_side(wide, narrow) if is_worth_it else None


def _side_by_side(first: Task, second: Task) -> Task:
    joined = replace(first, targets=first.targets + second.targets, values=first.values + second.values)
    return replace(joined, is_compared=first.is_compared or second.is_compared)


def _pairings(first: Task, second: Task) -> Iterator[dict[Var, Var]]:
    """Ways to give axes of the second task the names of the first's, such that few values are left over."""
    choices = [
        [*(own for own in first.axes if own.extent == axis.extent), *[None] * (axis.extent <= SHORT_AXIS)]
        for axis in second.axes
    ]
    for chosen in itertools.islice(itertools.product(*choices), 32 * MAX_PAIRINGS):
        pairing = {axis: own for axis, own in zip(second.axes, chosen, strict=True) if own is not None}
        left_over = [
            [axis.extent for axis in task.axes if axis not in paired]
            for task, paired in ((first, set(pairing.values())), (second, set(pairing)))
        ]
        values = len(first.values) * math.prod(left_over[0]) + len(second.values) * math.prod(left_over[1])
        is_distinct = len(set(pairing.values())) == len(pairing)
        if is_distinct and values <= MAX_VALUES and max(left_over[0], default=1) <= SHORT_AXIS:
            yield pairing


def _over(task: Task, names: dict[Var, Var]) -> Task:
    """The task with some axes renamed, and the others written out."""
    others = [axis for axis in task.axes if axis not in names]
    targets: list[Load] = []
    values: list[Expr] = []
    for point in itertools.product(*(range(axis.extent) for axis in others)):
        changes: dict[Expr, Expr] = dict(names.items())
        changes.update((axis, ir.const(k, axis.dtype)) for axis, k in zip(others, point, strict=True))
        targets += (each for each in ir.replace(task.targets, changes) if isinstance(each, Load))
        values += ir.replace(task.values, changes)
    axes = [axis for axis in task.axes if axis in names.values()]
    axes = axes if len(axes) == len(names) else list(names.values())
    return replace(task, axes=tuple(axes), targets=tuple(targets), values=tuple(values))
