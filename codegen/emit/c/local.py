"""The kernels of local formulas in C: the walk of a tree of boxes, and the two sorts."""

from __future__ import annotations

from ... import ir
from ...analysis.access import loads_in
from ...analysis.loops import Loop
from ...ir import Expr
from ...ir.kernels import TREE_STEP, CpuKernel, Traversal
from ...ir.reductions import REDUCTIONS
from ...library import c_sorting
from ...library.source import Definitions
from .. import text
from ..text import Text
from .c_ops import type_name
from .kernel import KernelWriter
from .lanes import LaneWriter


class TraversalWriter(KernelWriter):
    def __init__(self, kernel: CpuKernel, definitions: Definitions) -> None:
        super().__init__(kernel, definitions)
        assert kernel.traversal is not None
        self.path: Traversal = kernel.traversal
        self.variables |= {variable: self.names.new(name) for name, variable in self.path.counters.items()}

    def body(self) -> None:
        if self.path.written:
            self._prepare(self.kernel.task.values)
        else:
            super().body()

    def loop(self, loop: Loop) -> None:
        if loop.var is not self.path.over or loop.span != ir.whole(loop.var):
            super().loop(loop)
            return
        path, width = self.path, self.text(self.path.width)
        self.hold(path.steady)
        for fold in path.folds:
            record = REDUCTIONS[fold.reduction]
            places = self._state(record.fields, record.initial(fold.operands), in_lanes=True)
            self.known.update(zip(ir.parts(fold), places, strict=True))
        leaf, level, tests = names = [self.variables[each] for each in path.counters.values()]
        self.known.update(zip(path.counters.values(), map(Text, names), strict=True))
        home, stride, step = map(self.names.new, ("home", "stride", "walked"))
        self.line(f"int64_t {home} = 0;")
        with self.braces(f"for (int64_t {stride} = {width} / 2; {stride}; {stride} /= 2)"):
            self.line(f"const int64_t {leaf} = {home} + {stride};")
            self.compute([path.precedes])
            self.line(f"{home} = {self.text(path.precedes).at(1)} ? {leaf} : {home};")
        with self.braces(f"for (int64_t {step} = 0, {level} = 0, {tests} = 1; {step} < {width}; {tests}++)"):
            self.line(f"const int64_t {leaf} = {home} ^ {step};")
            with self.braces(f"if ({self.any_of(path.is_needed)})"):
                with self.braces(f"if ({level})"):
                    self.line(f"{level} -= {TREE_STEP};")
                    self.line("continue;")
                self._visit()
            self.line(f"{step} += (int64_t)1 << {level};")
            self.line(
                f"while (!({step} & (((int64_t){2**TREE_STEP} << {level}) - 1))) {level} += {TREE_STEP};"
            )
            self.line(f"{home} &= -((int64_t)1 << {level});")

    def _visit(self) -> None:
        path = self.path
        self.compute(path.span[:1] if path.has_inner_loops else path.span)
        if path.has_inner_loops:
            self.line(f"const int64_t {self.variables[path.over]} = {self.text(path.span[0])};")
            self.known[path.over] = Text(self.variables[path.over])
            self.take_term(path.folds, in_lanes=True)
            return
        with self._walking(path.over, path.span, (), in_lanes=False):
            if path.written:
                self._write(*path.written)
            self.take_term(path.folds, in_lanes=True)

    def _write(self, flag: Expr, value: Expr, *index: Expr) -> None:
        result, adds = self.kernel.task.targets[0].buffer, self.kernel.task.scatters
        stores = self.kernel.scattered() if adds else []
        self.hold([flag, *(term for _, term in stores)])
        with self.braces(f"if ({self.any_of(flag)})"):
            if adds:
                self.scatter([(target, term, flag) for target, term in stores])
                return
            with self.computing([value, *index], True, pragma=None):
                place = f"{self.argument(result)}[{self.text(index[0])}]"
                self.line(f"if ({self.text(flag)}) {place} = {self.text(value)};")


class RadixWriter(LaneWriter):
    def body(self) -> None:
        task, axis = self.kernel.task, self.kernel.task.axes[-1]
        starts = loads_in(ir.substitute(task.targets, axis, ir.const(0, axis.dtype)))
        sort = self.definitions.add_source("radix_sort", c_sorting.RADIX.format(index=type_name(axis.dtype)))
        self.line(f"{text.call(sort, *(f'&{self.element(x)}' for x in starts), self.text(ir.length(axis)))};")


class RowOrderWriter(LaneWriter):
    def body(self) -> None:
        start, count, total, *coordinates = self.kernel.task.values
        self.compute(named=[start, count, total])
        first = f"{self.argument(self.kernel.task.targets[0].buffer)} + {self.text(start)}"
        self.line(f"int64_t *const {(pairs := self.names.new('pairs'))} = {first};")
        columns = [f"{f'{k} * {self.text(total)} + ' * bool(k)}pair" for k in range(len(coordinates))]
        sort = self.definitions.add_source("sort_in_place", c_sorting.SORT_IN_PLACE)
        self.line(f"{sort}({pairs} + {len(columns) - 1} * {self.text(total)}, {self.text(count)});")
        with self.braces(f"for (int64_t pair = 0; pair < {self.text(count)}; pair++)"):
            (position,) = (x for x in ir.walk(coordinates) if isinstance(x, ir.Symbol))
            self.line(f"const int64_t {position.name} = {pairs}[{columns[-1]}];")
            self.compute(coordinates)
            for column, coordinate in zip(columns, coordinates, strict=True):
                self.line(f"{pairs}[{column}] = {self.text(coordinate)};")
