"""One scheduled kernel in C: its loops, scans and stores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from ... import ir
from ...analysis import loops
from ...analysis.loops import Loop
from ...ir import Expr, Fold, Load, Var
from ...ir.kernels import CpuKernel
from ...ir.reductions import REDUCTIONS, State, extended, improving
from ...library.source import Definitions
from ..text import Text
from ..writer import symbols
from .lanes import LANE, Lanes, LaneWriter

LINE_BYTES = 64


class KernelWriter(LaneWriter):
    def __init__(self, kernel: CpuKernel, definitions: Definitions) -> None:
        super().__init__(kernel, definitions)
        self.carries: dict[Fold, list[Text]] = {}
        self.starts: dict[Var, Expr] = {}

    def body(self) -> None:
        task, sweep = self.kernel.task, self.kernel.sweep
        self._prefetch(task.targets)
        if sweep is None:
            self._store()
            return
        over, span = sweep
        self.hold([*self.kernel.steady((*task.computed, *span)), *filter(None, [self.kernel.count])])
        with self._walking(over, span, task.computed, over in self.kernel.in_lanes):
            self._compact() if task.action == "compact" else self._store()

    def _prefetch(self, accesses: Iterable[Expr]) -> None:
        """Each line of the cache that the lanes take."""
        places = [
            self.kernel.prefetched[x] for x in accesses if isinstance(x, Load) and x in self.kernel.prefetched
        ]
        if not places or self.lanes is None:
            return
        indices = [index for place in places for index in place.args]
        self.compute(named=self._unknown(indices, lambda node: not self.varies(node)))
        variable, start, count, _ = self.lanes
        step = LINE_BYTES // max(place.dtype.itemsize for place in places)
        with self.braces(f"for (int64_t {LANE} = 0; {LANE} < {count} + {step}; {LANE} += {step})"):
            self.known[variable] = Text(LANE if start is None else f"({start} + {LANE})")
            self.compute(indices)
            for place in places:
                self.line(f"__builtin_prefetch(&{self.element(place)});")

    @contextmanager
    def _walking(self, over: Var, span: ir.Span, body: Iterable[Expr], in_lanes: bool) -> Iterator[None]:
        for scan in loops.scans_along(over, body):
            initial = REDUCTIONS[scan.reduction].initial(self.kernel.carried(scan, scan.operands))
            is_array = not in_lanes and self.varies(scan)
            self.carries[scan] = self._state(["carry"] * len(initial), initial, is_array)
        (start, stop, step), name = span, self.variables[over]
        self.starts[over] = start
        counter = self.names.new(f"{name}_start") if in_lanes else name
        stride = str(self.kernel.blocks[over] if in_lanes else self.text(step))
        advance = f"{counter}++" if stride == "1" else f"{counter} += {stride}"
        bounds = f"{counter} = {self.text(start)}; {counter} < {self.text(stop).at(6)}"
        with self.braces(f"for (int64_t {bounds}; {advance})"):
            if not in_lanes:
                self.known[over] = Text(name)
            with self.with_lanes(self.block_from(over, Text(counter), stop) if in_lanes else self.lanes):
                yield

    def _state(self, nouns: Sequence[str], initial: State, in_lanes: bool) -> list[Text]:
        """Variables or arrays with their first values. Every lane gets one, since all may be merged."""
        places = [self.declare(noun, x.dtype, in_lanes) for noun, x in zip(nouns, initial, strict=True)]
        with self.over_lanes() if in_lanes else nullcontext():
            self.set_all(places, initial)
        return places

    def loop(self, loop: Loop) -> None:
        over = loop.var
        in_lanes = over in self.kernel.in_lanes and not any(map(self.varies, loop.folds))
        every_lane = Lanes(over, None, str(self.kernel.blocks[over])) if in_lanes else self.lanes
        arrays = [fold for fold in loop.folds if in_lanes or self.varies(fold)]
        for fold in loop.folds:
            record = REDUCTIONS[fold.reduction]
            with self.with_lanes(every_lane):
                places = self._state(record.fields, record.initial(fold.operands), fold in arrays)
            self.known.update(zip(ir.parts(fold), places, strict=True))
        with self._walking(over, loop.span, loop.operands, in_lanes):
            self._prefetch(x for x in ir.dependents(loop.operands, over) if ir.ordered(x.free)[-1] is over)
            self._prepare(loop.operands)
            groups = [[fold] for fold in arrays] if over is self.kernel.apart else [arrays]
            for folds in filter(None, (*groups, [fold for fold in loop.folds if fold not in arrays])):
                self.take_term(folds, folds[0] in arrays, masks=in_lanes and over in self.kernel.vectors)
        for fold in arrays if in_lanes else ():
            self._merge_lanes(fold)

    def take_term(self, folds: Sequence[Fold], in_lanes: bool, masks: bool = False) -> None:
        states = [state for fold in folds for state in ir.parts(fold)]
        updates = [extended(fold, fold.operands) for fold in folds]
        needed = [x for update in updates for x in _without(update, states)]
        if (flag := improving(folds)) is not None:
            self.hold([fold.operands[0] for fold in folds])
        with (
            nullcontext() if flag is None else self.braces(f"if ({self.any_of(flag)})"),
            self.computing(needed, in_lanes, masks=masks),
        ):
            for fold, update in zip(folds, updates, strict=True):
                if masks:
                    update = ir.selected(self.is_new(), update, ir.parts(fold))
                self.set_all([self.text(state) for state in ir.parts(fold)], update)

    def _merge_lanes(self, fold: Fold) -> None:
        arrays = [self.text(state).code.removesuffix(f"[{LANE}]") for state in ir.parts(fold)]
        own = symbols([f"{array}[{LANE}]" for array in arrays], fold.operands)
        other = symbols([f"{array}[{LANE} + width]" for array in arrays], fold.operands)
        self.line("#pragma GCC unroll 8")
        with (
            self.braces(f"for (int64_t width = {self.kernel.blocks[fold.var] // 2}; width; width /= 2)"),
            self.with_lanes(Lanes(fold.var, None, "width")),
            self.over_lanes(),
        ):
            self.set_all(list(map(self.text, own)), REDUCTIONS[fold.reduction].merge(own, other))
        self.known.update(zip(ir.parts(fold), [Text(f"{array}[0]") for array in arrays], strict=True))

    def scan(self, scan: Fold) -> None:
        """If it runs along the lanes, this is a step for each."""
        places, terms = self.carries[scan], self.kernel.carried(scan, scan.operands)
        carry, is_first = symbols(places, terms), ir.apply("eq", scan.var, self.starts[scan.var])
        update = REDUCTIONS[scan.reduction].continued(is_first, carry, terms)
        running = [ir.cast(value, part.dtype) for value, part in zip(carry, scan.operands, strict=True)]
        if self.lanes is None or self.lanes.variable is not scan.var:
            with self.computing(_without(update, carry), self.varies(scan)):
                self.set_all(places, update)
            self.known.update(zip(ir.parts(scan), map(self.text, running), strict=True))
            return
        read = self.kernel.read_parts(scan, running)
        arrays = [self.declare("running", x.dtype, in_lanes=True) for x in read.values()]
        with self.computing(_without(update, carry), in_lanes=True, pragma=None):
            self.set_all(places, update)
            self.set_all(arrays, list(read.values()))
        self.known.update(zip(read, arrays, strict=True))

    def _store(self) -> None:
        task = self.kernel.task
        stores = list(zip(task.targets, task.values, strict=True))
        self._prepare(task.computed)
        if task.scatters:
            self.scatter([(target, value, _where_it_counts(value)) for target, value in stores])
            return
        if not self.kernel.held.isdisjoint(task.targets):
            self.hold(task.values)
        in_lanes = [store for store in stores if self.lanes and any(map(self.varies, store))]
        for group in filter(None, (in_lanes, [store for store in stores if store not in in_lanes])):
            roots = [node for target, value in group for node in (value, *target.args)]
            with self.computing(roots, group is in_lanes):
                for target, value in group:
                    self.line(f"{self.element(target)} = {self.stored(value)};")

    def scatter(self, stores: Sequence[tuple[Load, Expr, Expr | None]]) -> None:
        """Lanes may share a place, so only the additions are scalar code. A flag leaves out zeros."""
        by_flag: dict[Expr | None, list[tuple[Load, Expr]]] = defaultdict(list)
        for target, value, given in stores:
            flag = given if given is not None and self.varies(given) else None
            is_one = ir.is_op(value, "cast") and value.args[0] is flag
            by_flag[flag].append((target, ir.const(1, value.dtype) if is_one else value))
        roots = {flag: [x for at, term in own for x in (term, *at.args)] for flag, own in by_flag.items()}
        self.hold([x for flag, own in roots.items() for x in (flag, *own) if x is not None])
        for flag, own in by_flag.items():
            if flag is not None:
                self.over_flagged(flag, roots[flag], partial(self._combine, own))
                continue
            with self.computing(roots[flag], self.lanes is not None, "#pragma GCC unroll 4"):
                self._combine(own)

    def _combine(self, stores: Sequence[tuple[Load, Expr]]) -> None:
        for target, term in stores:
            place = self.element(target)
            if self.kernel.task.action == "add":
                self.line(f"{place} += {self.stored(term)};")
            else:
                self.line(
                    f"{place} = {self.stored(ir.apply('maximum', ir.symbol(place, term.dtype), term))};"
                )

    def _compact(self) -> None:
        """A block without a true flag leaves the count as it is. The result's columns are contiguous."""
        task, count = self.kernel.task, self.kernel.count
        assert count is not None
        (*coordinates, writes), place = task.values, task.targets[0].args[0]
        result, flag = self.argument(task.targets[0].buffer), self.kernel.flag
        self.hold([flag])
        with (
            self.braces(f"if ({self.any_of(flag)})"),
            self.computing([writes, place, *coordinates], self.lanes is not None, pragma=None),
            self.braces(f"if ({self.text(writes)})"),
        ):
            for column, coordinate in enumerate(coordinates):
                start = f" + {f'{column} * ' * (column > 1)}{self.text(count)}" if column else ""
                self.line(f"{result}[{self.text(place)}{start}] = {self.text(coordinate)};")


def _where_it_counts(term: Expr) -> Expr | None:
    """For a term under a mask. Its zeros are likely to share one place, and to wait for each other."""
    if ir.is_op(term, "cast") and term.args[0].dtype == torch.bool:
        return term.args[0]
    factors = ir.outermost([term], lambda node: not ir.is_op(node, "mul", "cast", "neg"))
    is_masked = any(ir.is_op(x, "where") or x.dtype == torch.bool for x in factors)
    return ir.apply("ne", term, 0) if is_masked else None


def _without(update: State, state: Sequence[Expr]) -> list[Expr]:
    """The largest parts of an update that do not read the state."""
    reading = set(state)
    nodes = ir.walk(update, lambda x: () if x in state or isinstance(x, ir.Part | ir.Load) else x.args)
    for node in nodes:
        if not isinstance(node, ir.Part | ir.Load) and not reading.isdisjoint(node.args):
            reading.add(node)
    uses = (arg for node in nodes if node in reading and node not in state for arg in node.args)
    return [node for node in (*update, *uses) if node not in reading]
