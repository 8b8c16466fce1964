"""Lowers a formula to tasks: one memoised function from a step and an index to a scalar expression."""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import cast

import torch

from .. import ir
from ..analysis.affine import Affine, combination
from ..analysis.intervals import AtAnyLength
from ..analysis.step_intervals import StepIntervals
from ..ir import Buffer, Expr, Load, Order, Var, dtypes, ranges, reductions, traversal
from ..ir.attributes import Gather, Input, RangedReduce, Scatter, Selection, Sort
from ..ir.elementwise import lower_map
from ..ir.formula import SHORT_AXIS, BestGroups, Formula, Step
from ..ir.overrides import NO_OVERRIDES, Overrides
from ..ir.program import Program
from ..ir.reductions import REDUCTIONS, State, result_of
from ..ir.sizes import span
from ..ir.tasks import Action, Task, dense_buffer
from ..ir.verify import checked
from . import bounds, scan_cuts, sharing, staging

# To scan a row for each of this many elements costs no more than to store it in strips.
FEW_PICKS = 8
INPUT_NAMES = "xyzuvw"
# The kinds of step whose kernels are templates, and how many last axes their tasks leave out.
_TEMPLATE_AXES = {"sort": 0, "select": 1, "expm": 2}

Index = tuple[Affine, ...]
# A step, and the index of one of its elements.
Place = tuple[int, Index]
# Yields the places that it needs and is sent their values, so deep graphs need no recursion.
Lowering = Generator[Place, Expr, Expr]


def lower(formula: Formula, overrides: Overrides = NO_OVERRIDES, joins: bool = True) -> Program:
    """Unless it `joins` those that share work, each task is as staging left it."""
    checked(formula, "expansion")
    limits = overrides.of(staging.Limits)
    program = _lowered(formula, limits, allows_strips=True)
    program = checked(scan_cuts.with_single_rows(program), "with_single_rows")
    if not joins:
        return program
    for arranged in (sharing.shared, sharing.apart):
        if scan_cuts.can_cut(result := replace(program, tasks=tuple(arranged(program.tasks)))):
            return checked(result, f"sharing.{arranged.__name__}")
    program = _lowered(formula, limits, allows_strips=False)
    return checked(replace(program, tasks=tuple(sharing.shared(program.tasks))), "sharing.shared")


def _lowered(formula: Formula, limits: staging.Limits, allows_strips: bool) -> Program:
    """Whether a scan is read in order shows only here, so staging is asked again about those that are not."""
    unordered: set[int] = set()
    in_strips: set[int] = set()
    while True:
        lowerer = _Lowerer(formula, staging.stages(formula, limits, unordered, in_strips), limits.int32_below)
        program = lowerer.program()
        repeated = lowerer.repeated_scans if allows_strips else set()
        if lowerer.unordered_scans <= unordered and repeated <= in_strips:
            return checked(program, "lowering")
        unordered |= lowerer.unordered_scans
        in_strips |= repeated


class _Lowerer:
    def __init__(self, formula: Formula, stages: staging.Stages, int32_below: int) -> None:
        self.formula, self.int32_below = formula, int32_below
        self.stages, self.in_strips, self.sums = stages
        # Those of the current task's sums. A selection with spare places leaves the last word to a later one.
        self.orders = self.sums.orders
        self.approximate = {
            position if x.is_streamed else x.operands[0]
            for position, x in enumerate(formula.steps)
            if isinstance(x.attr, Selection) and x.attr.spare
        }
        self.unordered_scans: set[int] = set()
        # Those of them whose rows are each scanned many times.
        self.repeated_scans: set[int] = set()
        # They hold whatever the data and the Python numbers.
        self.intervals = StepIntervals(formula, AtAnyLength())
        self.index_dtype = self._index_dtype()
        self.buffers: dict[int, Buffer] = {}
        self.params: dict[int, ir.Param] = {}
        # The one output axis that the current task walks in order, for a scan.
        self.sweep: Var | None = None
        # An output axis that a scan would take in order if the task walked it backwards.
        self.backwards: Var | None = None
        self.memo: dict[Place, Expr] = {}
        names = _names_of_tables(formula)
        for position, step in enumerate(formula.steps):
            if isinstance(layout := step.attr, Input):
                count = len(self.buffers)
                name = names.get(position, INPUT_NAMES[count] if count < len(INPUT_NAMES) else f"x{count}")
                self.buffers[position] = Buffer(name, step.shape, layout.strides, step.dtype, layout.aligned)
            elif step.kind == "scalar":
                self.params[position] = ir.param(len(self.params), dtypes.computed_in(step.dtype))

    def _index_dtype(self) -> torch.dtype:
        steps = self.formula.steps
        sizes = [size for step in steps for size in step.shape]
        layouts = [(step.shape, step.attr.strides) for step in steps if isinstance(step.attr, Input)]
        sizes += [max(span(shape, strides), *strides, 0) for shape, strides in layouts]
        # A large table exists one strip at a time, which has fewer elements than this.
        strip = self.formula.input_bytes + self.formula.output_bytes + 2**26
        for position in itertools.chain(*self.stages):
            is_cut = steps[position].op == "candidates" or position in self.in_strips
            sizes.append(min(steps[position].numel, strip) if is_cut else steps[position].numel)
        return torch.int32 if max(sizes, default=0) < self.int32_below else torch.int64

    def program(self) -> Program:
        inputs = tuple(self.buffers.values())
        tasks = []
        written: dict[int, Buffer] = {}
        for stage in self.stages:
            self.orders = {} if stage[0] in self.approximate else self.sums.orders
            targets = [self._new_buffer(position) for position in stage]
            written.update(zip(stage, targets, strict=True))
            tasks += self._tasks(stage, targets)
            self.buffers.update(zip(stage, targets, strict=True))
            self.memo.clear()
        outputs = tuple(written[position] for position in self.formula.outputs)
        return Program(
            inputs,
            tuple(self.params.values()),
            outputs,
            tuple(tasks),
            repeats_scans=bool(self.repeated_scans),
            strip_tables=frozenset(written[position] for position in self.in_strips),
        )

    def _new_buffer(self, position: int) -> Buffer:
        step = self.formula.steps[position]
        if position in self.formula.outputs:
            assert step.kind != "scatter" or step.dtype not in dtypes.HALVES
            return dense_buffer("out", step.shape, step.dtype)
        # A cast has rounded already, and the tensor cores take its halves as they are.
        return dense_buffer(
            "tmp", step.shape, step.dtype if step.op == "cast" else dtypes.computed_in(step.dtype)
        )

    def _domain(self, shape: Sequence[int]) -> tuple[tuple[Var, ...], Index]:
        axes = {axis: ir.var(0, axis, size, self.index_dtype) for axis, size in enumerate(shape) if size > 1}
        self.sweep = self.backwards = None
        index = tuple(Affine.of(axes[axis]) if axis in axes else Affine() for axis in range(len(shape)))
        return tuple(axes.values()), index

    def _load(self, buffer: Buffer, index: Index) -> Load:
        return ir.load(buffer, map(self._expr, index))

    def _tasks(self, stage: list[int], buffers: list[Buffer]) -> list[Task]:
        step = self.formula.steps[stage[0]]
        if step.kind == "nonzero":
            return [self._compaction(step, buffers[0])]
        if not step.numel:
            return []
        if step.is_streamed:
            return [
                self._best_in_ranges(step, buffers) if step.has_ranges else self._best_groups(step, *buffers)
            ]
        if step.kind in _TEMPLATE_AXES:
            return [self._of_template(step, buffers[0])]
        if step.kind == "scatter":
            return self._scatter(stage[0], buffers[0])
        stays_alone, is_compared = stage[0] in self.sums.stored_once, not self.sums.compared.isdisjoint(stage)
        return [replace(self._storing(stage, buffers), stays_alone=stays_alone, is_compared=is_compared)]

    def _of_template(self, step: Step, buffer: Buffer) -> Task:
        left_out = _TEMPLATE_AXES[step.kind]
        axes, start = self._domain(step.shape[: len(step.shape) - left_out] + (1,) * left_out)
        operands = tuple(self._load(self.buffers[operand], start) for operand in step.operands)
        action = "sort_descending" if step.kind == "sort" and step.record(Sort).descending else step.kind
        selection = step.attr if isinstance(step.attr, Selection) else None
        return Task(axes, (self._load(buffer, start),), operands, cast(Action, action), selection)

    def _best_groups(self, step: Step, buffer: Buffer) -> Task:
        selection, (axes, rows) = step.record(Selection), self._domain(step.shape[:-1])
        assert selection.width is not None
        name = BestGroups(selection.kept, selection.width, selection.descending)
        over = self._fresh_var(rows, self.formula.steps[step.operands[0]].shape[-1])
        key = self._value(step.operands[0], (*rows, Affine.of(over)))
        best = ir.fold(name, over, REDUCTIONS[name].lift(key, over))
        groups = reductions.ranked_positions(best) if name.width == 1 else _ascending(ir.parts(best)[1::2])
        places = (ir.const(place, self.index_dtype) for place in range(name.kept))
        targets = tuple(ir.load(buffer, (*map(self._expr, rows), place)) for place in places)
        return Task(axes, targets, tuple(ir.cast(x, buffer.dtype) for x in groups), stays_alone=True)

    def _best_in_ranges(self, step: Step, buffers: list[Buffer]) -> Task:
        selection, (axes, rows) = step.record(Selection), self._domain(step.shape[:-1])
        name = BestGroups(selection.kept, 1, selection.descending, in_ranges=True)
        over = self._fresh_var(rows, self.formula.steps[step.operands[0]].shape[-1])
        key, (start, _, stride) = self._value(step.operands[0], (*rows, Affine.of(over))), ir.whole(over)
        stop = self._marker(step, *(self._value(*self._broadcast(x, rows)) for x in step.operands[1:3]))
        state = ir.parts(ir.fold(name, over, REDUCTIONS[name].lift(key, over), (start, stop, stride)))
        stores = {
            ir.load(buffer, (*map(self._expr, rows), ir.const(place, self.index_dtype))): ir.cast(
                x, buffer.dtype
            )
            for buffer in buffers
            for place, x in enumerate(state[::2] if buffer.dtype.is_floating_point else state[1::2])
        }
        return Task(axes, tuple(stores), tuple(stores.values()), stays_alone=True)

    def _marker(self, step: Step, first: Expr, last: Expr) -> Expr:
        first, last = (ir.cast(each, self.index_dtype) for each in (first, last))
        return ranges.marker(first, last, self.buffers[step.operands[3]], step.attr.sparsity)

    def _storing(self, stage: list[int], buffers: list[Buffer]) -> Task:
        def task_at(index: Index) -> Task:
            targets = tuple(self._load(buffer, index) for buffer in buffers)
            values = (ir.cast(self._value(p, index), b.dtype) for p, b in zip(stage, buffers, strict=True))
            return Task(axes, targets, tuple(values))

        axes, index = self._domain(buffers[0].shape)
        found = set(self.unordered_scans), set(self.repeated_scans)
        task = task_at(index)
        if self.sweep is not None or (axis := self.backwards) is None:
            return task
        (self.unordered_scans, self.repeated_scans), self.memo = found, {}
        return task_at((*index[: axis.position], _from_the_end(axis), *index[axis.position + 1 :]))

    def _compaction(self, step: Step, buffer: Buffer) -> Task:
        """Its last axis is walked in order, even if that has one element."""
        shape = self.formula.steps[step.operands[0]].shape
        rows, index = self._domain(shape[:-1])
        self.sweep = last = ir.var(0, len(index), shape[-1], self.index_dtype)
        place = (*index, Affine.of(last))
        flag, *coordinates = (self._value(*self._broadcast(operand, place)) for operand in step.operands)
        row = ir.const(0, torch.int64)
        targets = tuple(ir.load(buffer, (row, ir.const(k, torch.int64))) for k in range(len(coordinates)))
        return Task((*rows, last), targets, (*coordinates, flag), "compact")

    def _scatter(self, position: int, buffer: Buffer) -> list[Task]:
        step = self.formula.steps[position]
        axes, index = self._domain(step.shape)
        zeros = Task(axes, (self._load(buffer, index),), (ir.const(0, buffer.dtype),))
        if not self.formula.steps[step.operands[0]].numel:
            return [zeros]
        axes, index = self._domain(self.formula.steps[step.operands[0]].shape)
        picked = [self._value(*self._broadcast(operand, index)) for operand in step.operands[1:]]
        target = self._load(buffer, self._picking(step, position, index, picked))
        term = self._value(step.operands[0], index)
        return [zeros, Task(axes, (target,), (term,), step.record(Scatter).action)]

    def _value(self, position: int, index: Index) -> Expr:
        return traversal.memoised(lambda key: self._lower(*key), (position, index), self.memo)

    def _lower(self, position: int, index: Index) -> Lowering:
        step = self.formula.steps[position]
        dtype = dtypes.computed_in(step.dtype)
        if position in self.buffers and (position not in self.in_strips or _reads_along(step, index)):
            buffer = self.buffers[position]
            moving = (at if stride else Affine() for at, stride in zip(index, buffer.strides, strict=True))
            place = (self._expr(at, (buffer, axis)) for axis, at in enumerate(moving))
            return ir.cast(ir.load(buffer, place), dtype)
        match step.kind:
            case "scalar":
                return self.params[position]
            case "constant":
                return ir.const(step.number, dtype)
            case "size":
                return ir.size(step.record(int), "size", dtype, position)
            case "iota":
                return ir.cast(self._expr(index[0], position), dtype)
            case "map":
                return lower_map(step.op, (yield from self._values(step.operands, index)), step.dtype)
            case "view":
                moved = (combination(((index[k], n) for k, n in x.terms), x.offset) for x in step.coordinates)
                return (yield step.operands[0], tuple(moved))
            case "gather":
                picked = yield from self._values(step.operands[1:], index)
                return (yield step.operands[0], self._picking(step, step.operands[0], index, picked))
            case "reduce":
                return ir.cast((yield from self._reduce(position, index)), dtype)
            case "scan":
                return ir.cast((yield from self._scan(position, index)), dtype)
        raise AssertionError(f"unknown kind of step: {step.kind}")

    def _values(self, operands: Sequence[int], index: Index) -> Generator[Place, Expr, list[Expr]]:
        values = []
        for operand in operands:
            values.append((yield self._broadcast(operand, index)))
        return values

    def _broadcast(self, operand: int, index: Index) -> Place:
        shape = self.formula.steps[operand].shape
        trailing = zip(shape, index[len(index) - len(shape) :], strict=True)
        return operand, tuple(Affine() if size == 1 else coordinate for size, coordinate in trailing)

    def _expr(self, coordinate: Affine, owner: Hashable = None) -> Expr:
        dtype = self.index_dtype
        total: Expr = ir.const(0, dtype)
        for term, step in coordinate.terms:
            factor = ir.const(step, dtype) if abs(step) <= SHORT_AXIS else ir.size(step, "step", dtype, owner)
            total = total + term * factor
        if coordinate.offset:
            total = total + ir.size(coordinate.offset, "offset", dtype, owner)
        return total

    def _picking(self, step: Step, table: int, index: Index, picked: list[Expr]) -> Index:
        """Where in the step `table` a gather reads or a scatter writes, given its indices' values."""
        shape = self.formula.steps[table].shape
        assert isinstance(step.attr, Gather | Scatter)
        wraps = step.attr.mode == "wrap"
        place = [
            Affine() if axis is None or size == 1 else index[axis]
            for axis, size in zip(step.attr.follows, shape, strict=True)
        ]
        for (axis, operand), value in zip(bounds.indexed_axes(step), picked, strict=True):
            if shape[axis] > 1:
                if not self.intervals.lies_in(operand, 0, shape[axis] - 1):
                    if value.dtype != torch.int32 or shape[axis] >= self.int32_below:
                        value = ir.cast(value, torch.int64)
                    value = _clamped(value, shape[axis], wraps, (table, axis))
                place[axis] = Affine.of(ir.cast(value, self.index_dtype))
        return tuple(place)

    def _fresh_var(self, index: Index, extent: int, order: Order = Order.FREE) -> Var:
        level = 1 + max((variable.level for variable in _variables(index)), default=0)
        return ir.var(level, 0, extent, self.index_dtype, order)

    def _reduce(self, position: int, index: Index) -> Lowering:
        step = self.formula.steps[position]
        (name, result), axis = result_of(step.reduction), step.axis
        reduction, extent = REDUCTIONS[name], self.formula.extent(step)
        zero = ir.const(0, self.index_dtype)
        if extent == 0:
            state = reduction.lift(ir.const(0, dtypes.computed_in(step.dtype)), zero)
            return result(reduction.initial(state))
        if extent == 1:
            value = yield step.operands[0], (*index[:axis], Affine(), *index[axis:])
            return result(reduction.joined([reduction.lift(value, zero)]))
        over = self._fresh_var(index, extent, self.orders.get(position, Order.FREE))
        value = yield step.operands[0], (*index[:axis], Affine.of(over), *index[axis:])
        start, stop, stride = ir.whole(over)
        if isinstance(step.attr, RangedReduce):
            stop = self._marker(step, *(yield from self._values(step.operands[1:3], index)))
        elif step.operands[1:] and extent > SHORT_AXIS:
            stop = ir.apply("if_any", (yield self._broadcast(step.operands[1], index)), stop)
        return result(ir.parts(ir.fold(name, over, reduction.lift(value, over), (start, stop, stride))))

    def _scan(self, position: int, index: Index) -> Lowering:
        step = self.formula.steps[position]
        (name, result), axis = result_of(step.reduction), step.axis
        reduction, here = REDUCTIONS[name], self._expr(index[axis], position)
        others = _variables(index[:axis] + index[axis + 1 :])
        is_fixed = position in self.orders
        if step.shape[axis] == 1:
            return result((yield from self._element(step, index, here)))
        if isinstance(here, Var) and self._walks(here, others):
            state = yield from self._element(step, index, here)
            return result(ir.parts(ir.fold(name, here, state, running=True, in_sequence=is_fixed)))
        # Not read in order, so each element is a reduction of its own.
        needs_order = is_fixed or reduction.is_ordered or reduction.compounds or len(step.operands) > 1
        if here.free or needs_order:
            self.unordered_scans.add(position)
        if _reads_along(step, index):
            self.repeated_scans.add(position)
        for variable in here.free:
            if index[axis] == _from_the_end(variable) and _can_sweep(variable, others):
                self.backwards = variable
        over = self._fresh_var(index, step.shape[axis])
        state = yield from self._element(step, (*index[:axis], Affine.of(over), *index[axis + 1 :]), over)
        if needs_order:
            scan = ir.fold(name, over, state, running=True, in_sequence=is_fixed)
            return result(reductions.last_of(scan, here))
        prefix = reduction.masked(ir.apply("le", over, here), state)
        return result(ir.parts(ir.fold(name, over, prefix)))

    def _element(self, scan: Step, index: Index, at: Expr) -> Generator[Place, Expr, State]:
        values = yield from self._values(scan.operands, index)
        reduction = REDUCTIONS[result_of(scan.reduction)[0]]
        return reductions.state_of(values) if values[1:] else reduction.lift(values[0], at)

    def _walks(self, along: Var, others: set[Var]) -> bool:
        """Whether a loop visits `along` in order while the other variables stand still."""
        if along.level > 0:
            return all(other.level < along.level for other in others)
        if _can_sweep(along, others):
            self.sweep = self.sweep or along
            return self.sweep is along
        return False


def _names_of_tables(formula: Formula) -> dict[int, str]:
    names: dict[int, str] = {}
    for _, rows, _, table in (step.operands for step in formula.steps if step.has_ranges):
        while formula.steps[rows].operands:
            rows = formula.steps[rows].operands[0]
        names |= {rows: "entries", table: "ranges"}
    return names


def _ascending(values: Sequence[Expr]) -> list[Expr]:
    """By Batcher's network, in which what is missing up to a power of two would be largest and stay put."""
    result, size = list(values), 1
    while size < len(result):
        for gap in (size >> halvings for halvings in range(size.bit_length())):
            for low in range(len(result) - gap):
                if (low // gap + (gap < size)) % 2 == 0 and low // (2 * size) == (low + gap) // (2 * size):
                    pair = result[low], result[low + gap]
                    result[low], result[low + gap] = ir.apply("minimum", *pair), ir.apply("maximum", *pair)
        size *= 2
    return result


def _reads_along(scan: Step, index: Index) -> bool:
    """Whether it reaches more than a few elements of each row."""
    axis = scan.axis
    along, across = _variables([index[axis]]), _variables(index[:axis] + index[axis + 1 :])
    # One variable may run through both rows and their elements, as that of a flattened scan does.
    visits = math.prod(each.extent for each in along & across) * scan.shape[axis] // max(scan.numel, 1)
    return math.prod(each.extent for each in along - across) * max(visits, 1) > FEW_PICKS


def _can_sweep(along: Var, others: set[Var]) -> bool:
    return along not in others and all(each.level == 0 for each in (along, *others))


def _from_the_end(axis: Var) -> Affine:
    return Affine(((axis, -1),), axis.extent - 1)


def _variables(index: Iterable[Affine]) -> set[Var]:
    return {variable for coordinate in index for term, _ in coordinate.terms for variable in term.free}


def _clamped(index: Expr, size: int, wraps: bool, owner: Hashable) -> Expr:
    zero, last = ir.const(0, index.dtype), ir.size(size - 1, "last", index.dtype, owner)
    if wraps:
        wrapped = index + last + 1
        index = ir.apply("where", ir.apply("lt", index, zero), wrapped, index)
    return ir.apply("minimum", ir.apply("maximum", index, zero), last)
